from tidewise.control.failure_rate import FailureRate


def after(rate, seconds, requests, failed):
    for _ in range(seconds):
        rate.step(1, requests, failed)
    return rate.failing


def test_a_few_failures_raise_nothing():
    assert not after(FailureRate(), 600, 100, 4) and not after(FailureRate(), 15, 0.2, 0.2)


def test_it_ends_only_on_enough_requests_well_under_the_limit():
    rate = FailureRate()
    assert after(rate, 15, 100, 50) == 0.5
    assert after(rate, 60, 100, 4) and after(rate, 600, 0, 0) and after(rate, 10, 1, 0) and not rate.recovered
    assert not after(rate, 10, 1, 0) and rate.recovered
