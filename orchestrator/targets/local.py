"""The target of a sweep that `ordsweep run` drives from this machine."""

from dataclasses import dataclass

from analysis.errors import InputError
from orchestrator.store.home import Home
from orchestrator.store.lease import find_driver, interrupt_holder, leased_names
from orchestrator.store.ui import serve_ui


@dataclass(frozen=True)
class LocalTarget:
    home: Home

    def report_job(self, name: str) -> None:
        """There is nothing to report, since no scheduler stands between the user and the driver."""

    def phase(self, name: str) -> str | None:
        return driver.phase if (driver := find_driver(self.home, name)) else None

    def active_sweeps(self) -> list[str]:
        return leased_names(self.home)

    def stop(self, name: str) -> bool:
        if interrupt_holder(self.home, name):
            return True
        if driver := find_driver(self.home, name):
            raise InputError(
                f"the sweep {name!r} is running as process {driver.pid} on {driver.host}, and cannot be interrupted "
                "from here. Stop it on that machine, with the home from which it was started."
            )
        return False

    def save_store(self) -> None:
        """There is nothing to do, since this store is not lost when the sweep or the machine stops."""

    def show_ui(self, port: int) -> None:
        serve_ui(self.home, port)
