import json
import os
import sys
from pathlib import Path

import pytest

from support.servers import find_free_ports, run_server

ALLOW_ALL_POLICY = {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": "s3:*", "Resource": "*"}]}


@pytest.fixture(scope="session")
def s3_environment(tmp_path_factory):
    """Run moto's S3 server on loopback with the bucket `jets`, and yield the variables that give access to it."""
    import boto3

    (port,) = find_free_ports(1)
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", port]
    # moto verifies the signature of every request after the first four, which create the bucket and the user.
    server_environment = os.environ | {"INITIAL_NO_AUTH_ACTION_COUNT": "4", "AWS_EC2_METADATA_DISABLED": "true"}
    with run_server(command, tmp_path_factory.mktemp("s3") / "moto.log", "Running on", env=server_environment):
        session = boto3.Session(aws_access_key_id="setup", aws_secret_access_key="setup", region_name="us-east-1")
        session.client("s3", endpoint_url=url).create_bucket(Bucket="jets")
        iam = session.client("iam", endpoint_url=url)
        iam.create_user(UserName="tester")
        iam.put_user_policy(UserName="tester", PolicyName="s3", PolicyDocument=json.dumps(ALLOW_ALL_POLICY))
        key = iam.create_access_key(UserName="tester")["AccessKey"]
        yield {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": key["AccessKeyId"],
            "AWS_SECRET_ACCESS_KEY": key["SecretAccessKey"],
            "AWS_EC2_METADATA_DISABLED": "true",
        }


@pytest.fixture
def bucket(s3_environment, monkeypatch):
    for name, value in s3_environment.items():
        monkeypatch.setenv(name, value)
    return Path("s3://jets")
