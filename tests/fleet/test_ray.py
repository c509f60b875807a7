import sys

from tests.train.test_processes import isolated


def test_on_ray():
    assert "1 passed" in isolated(sys.executable, "-m", "pytest", "--tb=short", "tests/fleet/ray_cases.py")
