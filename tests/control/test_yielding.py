from itertools import groupby

from tidewise.control.yielding import Signs, Stance, Yielding

TICK_S = 0.04


def stances(signs_at, seconds, **options):
    law = Yielding(grace_s=1, **options)
    return [law.step(tick * TICK_S, signs_at(tick * TICK_S, law.stance)) for tick in range(int(seconds / TICK_S))]


def course(seen):
    return [stance.name for stance, _ in groupby(seen)]


def test_a_surge_pauses_the_job_within_200_ms_and_it_comes_back_by_steps():
    seen = stances(lambda time_s, _: Signs(use=1.0 if 2 < time_s < 4 else 0.33), 6)
    assert course(seen) == ["RUN", "PAUSE", "THROTTLE", "RUN"]
    assert seen.index(Stance.PAUSE) * TICK_S <= 2.2


def test_delay_is_held_against_the_job_only_if_it_ends_when_the_job_rests():
    def seen(guilty):
        def signs(_, stance):
            ran = stance < Stance.THROTTLE
            return Signs(use=0.3, delay=0.1 if ran or not guilty else 0.0, job_ran=ran)

        return stances(signs, 60)[750:]

    assert set(seen(guilty=False)) == {Stance.RUN}
    assert seen(guilty=True).count(Stance.RUN) < 250


def test_trouble_that_returns_at_once_makes_the_job_wait_longer():
    seen = stances(lambda _, stance: Signs(outbid=stance < Stance.PAUSE), 60)
    assert course(seen).count("PAUSE") < 20


def test_lasting_shortage_or_a_long_pause_ends_in_a_notice_and_then_eviction():
    short = stances(lambda time_s, _: Signs(memory_free=0.04 if time_s < 2.5 else 1), 5)
    assert (
        course(short)
        == course(stances(lambda *_: Signs(outbid=True), 5, patience_s=2))
        == ["PAUSE", "MIGRATE", "EVICT"]
    )
    assert course(stances(lambda *_: Signs(memory_free=0.01), 1)) == ["EVICT"]
