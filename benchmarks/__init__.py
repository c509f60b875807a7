"""Each module measures one published figure beside its peer: `python -m benchmarks.SUBJECT.NAME`."""
