"""A lease on this process's profiler, during which the agent's captures leave it alone."""

from sliceprof._agent import Agent, BusyError, Error, is_configured, log

# Short, because the job is waiting.
TIMEOUT_SECS = 1.0


class Lease:
    """Held for as long as a connection is open, so it ends with the process however that dies.

    Raises `BusyError` if a capture has the profiler. With no agent to ask, it is granted.
    """

    def __init__(self) -> None:
        self._agent: Agent | None = None
        try:
            if is_configured():
                self._agent = Agent(TIMEOUT_SECS)
                self._agent.send("POST", "/v1/lease")
        except BusyError:
            raise
        except Error as error:
            log.warning("tracing without a lease: %s", error)

    def release(self) -> None:
        if self._agent:
            self._agent.close()
