"""A run's config. schema.py lists the keys, and loading.py shows the way from a file to a checked `Config`."""

from instar_services.config.checks import check_resume
from instar_services.config.files import dump_config
from instar_services.config.loading import load_config
from instar_services.config.paths import map_paths
from instar_services.config.schema import AgentConfig, Config, EngineConfig, run_arguments

__all__ = [
    "AgentConfig",
    "Config",
    "EngineConfig",
    "check_resume",
    "dump_config",
    "load_config",
    "map_paths",
    "run_arguments",
]
