"""Every benchmark behind a published figure, one after another. One that fails does not stop the rest."""

import argparse
import shlex
import subprocess
import sys

RUNS = """
solver
overhead
surge
surge --seeds 3 --shapes
overload
revenue
demo_surge --stretch 2
capacity
upsets
chain --seconds 35
simulated {data}
harvest --seconds 12
controller_reaction
controller_scale
controller_faults surge
controller_faults writes
controller_faults writes --database {database}
controller_faults disk --small {small}
controller_faults standby --database {database} --seeds 3
controller_rollouts --seeds 5
controller_alerts {data} --seed 1
bad_days limits
bad_days sizes
bad_days interrupts
fuzz
soak --rate 20
table
table --hold 100000000
training lr
training deepfm
training workers
towers --rows 150000
preemption --upsets 25
preemption --upsets 25 --model lr --seed 1
preemption --upsets 25 --model lr --seed 2
accuracy {data}
recall
scoring
boosting {data}
graphs {data}
federation {data}
tuning {data}
tuning {data} --model gbdt --seeds 0
mesh
fleet_deadlines {data} all
fleet_deadlines {data} scarce one-zone --jobs 1000
fleet_deadlines {data} --jobs 1000 --first-day 1
fleet_deadlines {data} green --jobs 1000 --first-day 1
fleet_placement {data} --days 7
fleet_placement {data} --days 7 --first-day 5 --ends
duplicates {data} --seeds 5
duplicates {data} --many 1500
products {data} --plain-epochs 2
receipts {data}
yolo {data} --steps 8
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="the folder of public data")
    parser.add_argument("--database", help="the URL of an empty PostgreSQL database")
    parser.add_argument("--small", help="a folder on a file system of a few MB, to be filled")
    given = {name: shlex.quote(value) for name, value in vars(parser.parse_args()).items() if value}
    failed = []
    for run in RUNS.strip().splitlines():
        try:
            module, *arguments = shlex.split(run.format(**given))
        except KeyError as lacking:
            print(f"== {run}: skipped, for want of {lacking.args[0].upper()}", flush=True)
            continue
        print(f"== {run}", flush=True)
        if subprocess.run([sys.executable, "-m", f"benchmarks.{module}", *arguments]).returncode:
            failed.append(run)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
