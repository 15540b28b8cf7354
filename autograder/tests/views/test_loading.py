from trainfit import views


def timeline(late, wait=0.2):
    """Six sleeps of 0.2 s and 0.1 s in turn, each of which ends `late`."""
    lanes, clock = {"training": [], "loading": []}, 1000.0
    for _ in range(6):
        for lane, length in (("loading", wait), ("training", 0.1)):
            lanes[lane].append((clock, clock + length + late))
            clock += length + late
    return views.loading.activity({"no workers": lanes}, "Turns", tick=0.1).png


def test_late_sleeps_leave_the_timeline_as_it_was():
    assert timeline(late=0.0) == timeline(late=0.03)


def test_a_longer_wait_shows_in_the_timeline():
    assert timeline(late=0.0) != timeline(late=0.0, wait=0.3)
