"""Collects the data of the report page and renders it."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bladenet.audit.findings import Finding
from bladenet.consensus.voting import UpdateStatus
from bladenet.errors import BadInput, BladenetError, UnsupportedFormatVersionError
from bladenet.report import figures
from bladenet.report.markup import render_template
from bladenet.report.pay import summarize_pay
from bladenet.report.request import ReportRequest
from bladenet.report.results import read_results
from bladenet.report.rounds import count_statuses
from bladenet.report.source import ReportSource, load_report_source
from bladenet.storage.model_directory import find_model_directory

if TYPE_CHECKING:
    from bladenet.report.turbines import TurbineReport

# The maximum item count of each list. The page says where it truncates one.
LIMITS = {
    "grid_members": 32,
    "grid_rounds": 40,
    "blocks": 100,
    "findings": 50,
    "plotted_machines": 12,
    "machines": 256,
    "events": 8,
    "scores": 40,
}


@dataclass(frozen=True)
class ReportPage:
    """A rendered page. `no_alarms_reason` says why a model's alarms are not shown."""

    html: bytes
    findings: list[Finding]
    no_alarms_reason: str | None


def build_page(request: ReportRequest, *, live: bool = False) -> ReportPage:
    """Audit the directory of `request` and render its page, which refreshes itself if `live`."""
    source, turbine_report, no_alarms_reason = load_report_source(request, live=live), None, None
    try:
        turbine_report = _load_turbine_report(source)
    except BladenetError as error:
        # Errors in paths that the user passed must not be suppressed.
        if request.path_overrides or isinstance(error, UnsupportedFormatVersionError):
            raise
        no_alarms_reason = str(error)
    status_counts = count_statuses(source.rounds)
    values = {
        "live": live,
        "created_seconds": time.time(),
        "limits": LIMITS,
        "figures": figures,
        "rate": request.rate,
        "source": source,
        "sensors": source.settings.task_spec.has_sensor_data,
        "results": read_results(source),
        "pay_summary": summarize_pay(source.audit),
        "updates": {status.value: status_counts[status] for status in UpdateStatus},
        "turbine_report": turbine_report,
        "no_alarms_reason": no_alarms_reason,
    }
    return ReportPage(
        render_template("report.html", values), source.audit.findings, no_alarms_reason
    )


def _load_turbine_report(source: ReportSource) -> TurbineReport | None:
    """Return None until `source` has a sensor model."""
    if source.state not in ("finished", "node") or not source.settings.task_spec.has_sensor_data:
        return None
    try:
        find_model_directory(source.path)
    except BadInput:
        return None
    from bladenet.report.turbines import build_turbine_report  # Imports torch, which takes seconds.

    return build_turbine_report(source)
