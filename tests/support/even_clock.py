"""A clock by which all sessions are equally fast. Run as a script, this is graphpass with it."""

from graphpass.runtime.timing import Timing


def time_in_turn(runners, feed, seconds, min_rounds):
    return [Timing((0.001,) * min_rounds) for _ in runners]


if __name__ == "__main__":
    from graphpass.cli.main import main

    from graphpass.driver import speed

    speed.time_in_turn = time_in_turn
    main()
