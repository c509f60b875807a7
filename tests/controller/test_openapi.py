import subprocess
import sys
from pathlib import Path

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance,ignored_auth"


def test_schemathesis_finds_nothing(running, tmp_path):
    token = running.api.post("tokens/fuzzer-of-the-api", json={"role": "operator"}).json()["token"]
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{running.url}/openapi.json", "--checks", CHECKS]
    options = "--phases fuzzing --max-examples 8 --seed 1 --generation-database none --suppress-health-check all"
    ended = subprocess.run(
        [*command, *options.split(), "-H", f"Authorization: Bearer {token}"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0 and " passed" in ended.stdout, ended.stdout + ended.stderr
    assert running.health() == 200
