from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from tidewise._errors import InputError
from tidewise.cli.terminal import needing, notes, printable, progress, say
from tidewise.cli.train import Status, conclude, setting

federate = Typer(help="Train one model on several parties' data, which each keeps to itself.", no_args_is_help=True)

Model = Annotated[str, Argument(help="lr, fm, deepfm or dcn.")]
Data = Annotated[Path, Argument(help="This party's own CSV, Parquet or JSON Lines, or a folder of them.")]
Out = Annotated[Path, Option(help="The folder for this party's model.")]
Listen = Annotated[str, Option(help="Where the others join, as HOST:PORT.")]
Label = Annotated[str | None, Option(help="The column to predict, unless it is label, click or y.")]
Positive = Annotated[str | None, Option(help="The label to score, unless it is the one that sorts last.")]
Features = Annotated[Path | None, Option(help="The features: an edited copy of a model's spec.json.")]
Holdout = Annotated[float, Option(help="The share of rows held out.", min=0, max=0.5)]
Epochs = Annotated[int | None, Option(help="At most so many passes.", min=1)]
Settings = Annotated[list[str] | None, Option("--set", help="NAME=VALUE, such as dim=32. May be repeated.")]
Certificate = Annotated[Path | None, Option(help="A PEM file with this host's TLS certificate and key.")]
Timeout = Annotated[float, Option(help="Seconds to wait for a party's answer.", min=0.1, max=1e6)]
Json = Annotated[bool, Option("--json", help="Print the figures as JSON.")]
LOCAL = "127.0.0.1:8750"


@federate.command()
def horizontal(
    model: Model,
    parties: Annotated[int, Option(help="How many will join.", min=2, max=100)],
    out: Out,
    listen: Listen = LOCAL,
    label: Label = None,
    positive: Positive = None,
    spec: Features = None,
    holdout: Holdout = 0.1,
    epochs: Epochs = None,
    settings: Settings = None,
    certificate: Certificate = None,
    timeout: Timeout = 600,
    as_json: Json = False,
) -> None:
    """Coordinate parties that have the same columns and different rows. It reads no data itself."""
    with needing("federated"):
        from tidewise.train.federation.horizontal import coordinate
        from tidewise.train.federation.link import Meeting
        from tidewise.train.group import Group
        from tidewise.train.job import Job

        chosen, launcher = dict(map(setting, settings or ())), Group()
        job = Job(
            model, Path("/dev/null"), out, label, positive, spec=spec, holdout=holdout, epochs=epochs, settings=chosen
        )
        with progress() as bar:
            launcher.note = Status(bar, endless=True)
            outcome = coordinate(job, parties, Meeting(listen, certificate, timeout), launcher)
    conclude(outcome, out, as_json)


@federate.command()
def vertical(
    model: Model,
    data: Data,
    out: Out,
    column: Annotated[str, Option("--id", help="The column of the IDs that the publisher has too.")] = "id",
    listen: Listen = LOCAL,
    label: Label = None,
    positive: Positive = None,
    spec: Features = None,
    holdout: Holdout = 0.1,
    epochs: Epochs = None,
    settings: Settings = None,
    certificate: Certificate = None,
    timeout: Timeout = 600,
    as_json: Json = False,
) -> None:
    """As the advertiser, who has the labels, train a split model with a publisher who has more columns."""
    with needing("federated"):
        from tidewise.train.federation.advertiser import advertise
        from tidewise.train.federation.link import Meeting
        from tidewise.train.group import Group
        from tidewise.train.job import Job

        chosen, launcher = dict(map(setting, settings or ())), Group()
        job = Job(model, data, out, label, positive, spec=spec, holdout=holdout, epochs=epochs, settings=chosen)
        with progress() as bar:
            launcher.note = Status(bar, endless=True)
            outcome = advertise(job, column, Meeting(listen, certificate, timeout), launcher)
    conclude(outcome, out, as_json)


@federate.command()
def join(
    kind: Annotated[str, Argument(help="horizontal or vertical: what this party agrees to.")],
    data: Data,
    out: Out,
    address: Annotated[str, Option(help="Where the host listens, as HOST:PORT.")] = LOCAL,
    column: Annotated[
        str | None, Option("--id", help="vertical: the IDs' column, if the host's has another name.")
    ] = None,
    spec: Annotated[Path | None, Option(help="vertical: the features, as an edited spec.json.")] = None,
    certificate: Annotated[Path | None, Option(help="A PEM file with the host's certificate, or its issuer's.")] = None,
    timeout: Annotated[float, Option(help="Seconds to wait for the host to listen.", min=0.1, max=1e6)] = 600,
) -> None:
    """Take part with this party's data: in a horizontal federation, or as the publisher in a vertical one."""
    if kind not in ("horizontal", "vertical") or (kind == "horizontal" and (column or spec)):
        raise InputError(f"the kind is {kind!r}; expected horizontal, or vertical, which alone takes --id and --spec")
    with needing("federated"):
        from tidewise.tables.log import Log
        from tidewise.train.federation.link import Meeting

        if kind == "horizontal":
            from tidewise.train.federation.horizontal import take_part
        else:
            from tidewise.train.federation.publisher import publish

        Log(data, ()).files()
        with Meeting(address, certificate, timeout).visiting() as link:
            notes.print(printable(f"Joined {address}"))
            offer = link.receive()[0]
            if offer["kind"] != kind:
                link.refuse(f"it agreed to a {kind} federation")
                raise InputError(f"the host's federation is not {kind}")
            if kind == "horizontal":
                take_part(link, offer, data, out, notes.print)
            else:
                publish(link, offer, data, out, column, spec)
    say(f"Model: {out}")
