"""The rules by which the supervisor restarts a process, or gives up on it."""

from collections.abc import Mapping

from instar_services.launch import exit_codes

MAX_RESTARTS = 5  # in a row that bring the run no further
_FIRST_PAUSE_SECONDS = 0.25


def would_fail_again(code: int, is_trainer: bool, has_made_a_step: bool) -> bool:
    """Whether a restart is pointless: for an explained error, and for a trainer's bug before the run's first step."""
    if code == exit_codes.EXPLAINED:
        return True
    return code == exit_codes.FAILED and is_trainer and not has_made_a_step


def pause_seconds(deaths: int) -> float:
    """Returns the wait before a restart, which doubles with each death in a row."""
    return _FIRST_PAUSE_SECONDS * 2 ** (deaths - 1)


def likeliest_cause(codes: Mapping[str, int]) -> str:
    """Returns which of a trainer's ended ranks brought down the others, from each rank's exit code."""

    def suspicion(name: str) -> int:
        code = codes[name]
        if code < 0:  # killed by a signal
            return 3
        if code == exit_codes.EXPLAINED:
            return 2
        return 0 if code == exit_codes.FINISHED else 1

    return max(codes, key=suspicion)
