"""Read and edit cluster.yaml. It is Ray's cluster file, with ordsweep's own values under `provider.ordsweep`."""

import ipaddress
import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import Field, ValidationError, field_validator

from analysis.errors import InputError, raise_if_problems
from orchestrator.store.home import PathLike
from orchestrator.store.storage import S3Storage
from orchestrator.sweep import yaml_text
from trainables.settings import Settings

MIN_SSH_PREFIX_LENGTH = 8  # A /8 is the widest range of addresses that may be given SSH access.
OWN_VALUES_PATH = ("provider", "ordsweep")
PATHS_OF_RAYS_VALUES = {"cluster_name": (), "region": ("provider",)}
MAX_ARTIFACT_ADDRESS_LENGTH = 200  # This is the width of MLflow's column, which PostgreSQL enforces and SQLite ignores.


class Values(Settings):
    """The values under `provider.ordsweep`, which docs/cluster.md describes."""

    ssh_from: str = ""
    bucket: str = ""
    gpu_instance: str
    second_gpu_instance: str = ""
    third_gpu_instance: str = ""
    spot_workers: int = Field(ge=0)
    on_demand_workers: int = Field(ge=0)
    cpu_instance: str = ""
    cpu_workers: int = Field(0, ge=0)
    price_per_hour: float | None = Field(None, gt=0)
    store: str = ""
    gpus_per_worker: int | None = Field(None, ge=0)
    machine_image: str = ""
    head_image: str = ""
    worker_image: str = ""
    head_role: str = ""
    worker_role: str = ""
    security_group: str = ""
    wheel_folder: str = ""

    @field_validator("price_per_hour", "gpus_per_worker", mode="before")
    @classmethod
    def _empty_is_unset(cls, value: object) -> object:
        return None if value == "" else value

    @field_validator("ssh_from")
    @classmethod
    def _check_ssh_range(cls, value: str) -> str:
        try:
            network = ipaddress.IPv4Network(value.strip(), strict=False) if value else None
        except ValueError:
            raise ValueError(f"should be an IPv4 address or a range such as 203.0.113.0/24, but is {value!r}") from None
        if network and network.prefixlen < MIN_SSH_PREFIX_LENGTH:
            raise ValueError(f"{value} opens SSH to much of the internet. Give your own address or network.")
        return str(network or "")

    @field_validator("bucket")
    @classmethod
    def _check_bucket_name(cls, value: str) -> str:
        name = value.removeprefix("s3://").rstrip("/")
        if name and not re.fullmatch(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]", name):
            raise ValueError(f"a bucket's name is 3 to 63 lower-case letters, digits, dots and hyphens, not {value!r}")
        return name

    @field_validator("store")
    @classmethod
    def _check_store_address(cls, value: str) -> str:
        if value and not value.startswith("postgresql"):
            raise ValueError("should be empty, or look like postgresql://user@host/database")
        return value


@dataclass(frozen=True)
class ClusterFile:
    path: Path
    text: str
    config: dict[str, Any]  # the whole file, as Ray reads it
    values: Values

    @classmethod
    def read(cls, path: PathLike) -> Self:
        path = Path(path).expanduser().absolute()
        if not path.exists():
            raise InputError(
                f"there is no {path}. Write one with `ordsweep cluster init`, or name another file with --cluster."
            )
        return cls.parse(path, yaml_text.read(path, path.name))

    @classmethod
    def parse(cls, path: Path, text: str) -> Self:
        as_text, lines = yaml_text.parse(text, path.name)
        try:
            config = yaml.safe_load(text)
            own_values = {key: value for key, value in as_text["provider"]["ordsweep"].items() if value is not None}
            name, region = config["cluster_name"], config["provider"]["region"]
            values = Values.model_validate(own_values)
        except (KeyError, TypeError, AttributeError):
            raise InputError(
                f"{path.name} needs `cluster_name`, `provider.region` and `provider.ordsweep`. "
                "`ordsweep cluster init --cluster NEW_FILE` writes a complete file."
            ) from None
        except yaml.YAMLError as error:
            raise InputError(f"{path.name}: Ray cannot read it: {error}") from None
        except ValidationError as error:
            raise_if_problems(yaml_text.describe_problems(error, lines, OWN_VALUES_PATH), path.name)
            raise
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,29}", name)):
            raise InputError(f"{path.name}: `cluster_name` should be up to 30 letters, digits, hyphens and underscores")
        if not re.fullmatch(r"[a-z]+(-[a-z]+)+-\d+", str(region)):
            raise InputError(f"{path.name}: `region` should look like us-east-1, but is {region!r}")
        return cls(path, text, config, values)

    @property
    def name(self) -> str:
        return self.config["cluster_name"]

    @property
    def region(self) -> str:
        return self.config["provider"]["region"]

    @property
    def gpus_per_worker(self) -> int:
        """The GPUs of one `gpu_instance`, which `cluster init` has looked up. It is taken to be 1 until then."""
        return 1 if self.values.gpus_per_worker is None else self.values.gpus_per_worker

    @cached_property
    def storage(self) -> S3Storage:
        """The cluster's folder on S3, which is s3://BUCKET/CLUSTER_NAME."""
        if not self.values.bucket:
            raise InputError(f"{self.path.name} names no bucket yet. Run `ordsweep cluster init`.")
        return S3Storage(f"s3://{self.values.bucket}/{self.name}", self.region)

    def aws(self, service: str) -> Any:
        """Return a boto3 client for an AWS service, such as "ec2", in the cluster's region."""
        return self._aws_session.client(service)

    @cached_property
    def _aws_session(self) -> Any:
        """A session reads each service's large description only once."""
        import boto3

        return boto3.Session(region_name=self.region)

    def with_values(self, **values: str | int) -> Self:
        """Return a copy in which these values are replaced. The file on disk is not changed.

        The text is edited in place, so that its comments and YAML anchors are kept.
        """
        text = self.text
        for key, value in values.items():
            node: Any = yaml.compose(text, yaml.SafeLoader)
            path = PATHS_OF_RAYS_VALUES.get(key, OWN_VALUES_PATH)
            for step in (*path, key):
                if (node := next((child for name, child in node.value if name.value == step), None)) is None:
                    place = f"under `{'.'.join(path)}`" if path else "at the top"
                    raise InputError(f'{self.path.name} lacks a line. Add `{key}: ""` {place}, and run this again.')
            start, end = node.start_mark.index, node.end_mark.index
            anchor = re.match(r"&\S+", text[start:end])
            separator = " " if start == end else ""  # A key without a value has no space after its colon yet.
            prefix = f"{anchor[0]} " if anchor else separator
            text = text[:start] + prefix + json.dumps(value, ensure_ascii=False) + text[end:]
        return self.parse(self.path, text)


def require_room_for_artifact_addresses(cluster: ClusterFile, sweep_name: str) -> None:
    """Raise an InputError if the cluster's store could not hold the addresses of the files of this sweep's runs."""
    # The folder's name ends in a random mark of 6 characters. A run's id has 32.
    longest_address = f"{cluster.storage.address}/artifacts/{sweep_name}@abcdef/{'0' * 32}/artifacts"
    if cluster.values.store and (excess := len(longest_address) - MAX_ARTIFACT_ADDRESS_LENGTH) > 0:
        raise InputError(
            f"MLflow on PostgreSQL allows {MAX_ARTIFACT_ADDRESS_LENGTH} characters for the address of a run's files, "
            f"which includes the names of the bucket, the cluster and the sweep. Shorten the sweep's name to "
            f"{len(sweep_name) - excess} characters."
        )
