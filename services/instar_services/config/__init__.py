"""The run's config."""

from instar_services.config.checks import check_resume
from instar_services.config.files import dump_config, load_config, map_paths
from instar_services.config.schema import AgentConfig, Config, run_arguments

__all__ = ["AgentConfig", "Config", "check_resume", "dump_config", "load_config", "map_paths", "run_arguments"]
