"""The routes with which operators and trainers change a running server. They have vLLM's paths and bodies."""

from disagg.api.admin.adapters import AdapterRoutes
from disagg.api.admin.group import Endpoint
from disagg.api.admin.info import InfoRoutes
from disagg.api.admin.pausing import PauseRoutes, SleepRoutes
from disagg.api.admin.weights import WeightRoutes
from disagg.api.admin.workers import WorkerRoutes
from disagg.api.frontend import FrontEnd
from disagg.api.intake import Intake
from disagg.settings.specs import ApiKeys


def admin_endpoints(frontend: FrontEnd, intake: Intake, keys: ApiKeys) -> list[Endpoint]:
    kinds = AdapterRoutes, InfoRoutes, PauseRoutes, SleepRoutes, WeightRoutes, WorkerRoutes
    return [endpoint for kind in kinds for endpoint in kind(frontend, intake, keys).guarded()]
