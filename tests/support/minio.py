"""A real MinIO server, with its STS, on loopback."""

import json
import secrets
import shutil
import subprocess
from pathlib import Path

import boto3
import urllib3

from support import process, s3
from support.roots import Bucket


def find_minio() -> str | None:
    return shutil.which(process.REPOSITORY / ".tools/minio/bin/minio") or shutil.which("minio")


class Minio:
    def __init__(self, program: str, folder: Path) -> None:
        address = f"127.0.0.1:{process.free_port()}"
        self.url = f"http://{address}"
        self.storage_options = {
            "aws_endpoint": self.url,
            "aws_region": "us-east-1",
            "aws_access_key_id": f"root{secrets.token_hex(6)}",
            "aws_secret_access_key": secrets.token_hex(16),
            "allow_http": "true",
        }
        settings = {
            "MINIO_ROOT_USER": self.storage_options["aws_access_key_id"],
            "MINIO_ROOT_PASSWORD": self.storage_options["aws_secret_access_key"],
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
        }
        command = [program, "server", "--quiet", "--address", address]
        command += ["--certs-dir", str(folder / "certs"), str(folder / "data")]
        self._log = folder / "minio.log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command, env=process.environment(settings), stdout=log, stderr=log
            )
        try:
            process.wait_until(self._is_ready, "MinIO is ready")
        except BaseException:
            self.stop()
            raise

    def _is_ready(self) -> bool:
        if self._process.poll() is not None:
            raise RuntimeError(f"MinIO did not start:\n{self._log.read_text()}")
        try:
            reply = urllib3.request("GET", f"{self.url}/minio/health/cluster", retries=False)
        except urllib3.exceptions.HTTPError:
            return False
        return reply.status == 200

    def new_root(self) -> Bucket:
        bucket = f"test-{secrets.token_hex(6)}"
        s3.client(self.storage_options).create_bucket(Bucket=bucket)
        return Bucket(f"s3://{bucket}/catalog", self.storage_options)

    def read_only_options(self) -> dict[str, str]:
        """Storage options with which MinIO itself refuses every write."""
        actions = ["s3:GetObject", "s3:ListBucket"]
        statement = {"Effect": "Allow", "Action": actions, "Resource": ["arn:aws:s3:::*"]}
        sts = boto3.client(
            "sts",
            endpoint_url=self.url,
            region_name=self.storage_options["aws_region"],
            aws_access_key_id=self.storage_options["aws_access_key_id"],
            aws_secret_access_key=self.storage_options["aws_secret_access_key"],
        )
        credentials = sts.assume_role(
            RoleArn="arn:aws:iam::000000000000:role/reader",
            RoleSessionName="reader",
            Policy=json.dumps({"Version": "2012-10-17", "Statement": [statement]}),
        )["Credentials"]
        return self.storage_options | {
            "aws_access_key_id": credentials["AccessKeyId"],
            "aws_secret_access_key": credentials["SecretAccessKey"],
            "aws_session_token": credentials["SessionToken"],
        }

    def stop(self) -> None:
        process.stop(self._process)
