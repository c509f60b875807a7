"""Every benchmark behind a published figure, one after another. One that fails does not stop the rest."""

import argparse
import shlex
import subprocess
import sys

RUNS = """
planning.solver
agent.overhead
agent.surge
agent.surge --seeds 3 --shapes
agent.overload
agent.door
agent.starved
agent.back_ends
agent.simulated_back_ends
agent.budgets
agent.revenue
agent.demo_surge
agent.demo_surge --cases 20 --calm 113
agent.demo_surge --cases trace --trace {data}/traffic/azure_llm_2023_code.csv
agent.routing {data}
agent.search {data}
planning.capacity
agent.shadow
agent.shadow search --data {data}
agent.upsets
agent.chain --seconds 35
agent.simulated {data} --seeds 20
fleet.harvest --seconds 12
fleet.evictions
controller.reaction
controller.scale
controller.faults surge
controller.faults writes
controller.faults writes --database {database}
controller.faults disk --small {small}
controller.faults standby --database {database} --seeds 3
controller.rollouts --seeds 5
controller.revenue
controller.planted --seeds 10 --first-seed 200
controller.alerts {data} --seed 1
robustness.bad_days limits
robustness.bad_days sizes
robustness.bad_days interrupts
robustness.fuzz
robustness.soak --rate 20
training.table
training.table --hold 100000000
training.reading
training.speed lr
training.speed deepfm
training.scale
training.speed workers
training.speed sharing
training.towers --rows 150000
training.preemption --upsets 25
training.preemption --upsets 25 --model lr --seed 1
training.preemption --upsets 25 --model lr --seed 2
training.accuracy {data}
training.ratings
training.targets {data}
training.next_item {data}
training.shop
training.large_log
agent.scoring_surge {data}
training.scoring
models.boosting {data}
models.ranking {data}
models.graphs {data}
models.federation {data} --seeds 2
models.tuning {data} --seeds 0 1 2
models.tuning {data} --model gbdt --seeds 0
models.mesh
fleet.deadlines {data} all
fleet.deadlines {data} scarce one-zone --jobs 1000
fleet.deadlines {data} --jobs 1000 --first-day 1
fleet.deadlines {data} green --jobs 1000 --first-day 1
fleet.placement {data} --days 7
fleet.placement {data} --days 7 --first-day 5 --ends
images.duplicates {data} --seeds 5
images.duplicates {data} --many 1500
images.look_alikes {data} --seed 7
images.index {data}
images.products {data} --plain-epochs 2
images.receipts {data}
images.yolo {data} --steps 8
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="the folder of public data")
    parser.add_argument("--database", help="the URL of an empty PostgreSQL database")
    parser.add_argument("--small", help="a folder on a file system of a few MB, to be filled")
    parser.add_argument("--only", default="", help="run those whose names start so, such as training or agent.surge")
    options = parser.parse_args()
    given = {name: shlex.quote(value) for name, value in vars(options).items() if value}
    failed = []
    for run in (each for each in RUNS.strip().splitlines() if each.startswith(options.only)):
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
