"""A real PostgreSQL on loopback, started once, with a new database for each test."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from uuid import uuid4

import pytest

PASSWORD = "open-s3same"


@pytest.fixture(scope="session")
def postgres_server():
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if initdb is None:
        pytest.skip("PostgreSQL is not installed (on Debian: apt-get install postgresql)")
    pytest.importorskip("psycopg2", reason="the extra `postgres` is not installed")
    owner = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:

        def run(program, *arguments):
            command = [Path(initdb).resolve().with_name(program), "-D", "data", *arguments]
            subprocess.run(command, cwd=folder, user=owner, check=True, stdout=subprocess.DEVNULL)

        Path(folder, "password").write_text(PASSWORD)
        if owner:
            shutil.chown(folder, owner)
        run(
            "initdb",
            "--no-sync",
            "--username=tuner",
            "--pwfile=password",
            "--auth=scram-sha-256",
            "--locale=C",
            "-EUTF8",
        )
        run("pg_ctl", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k '' -F", "start")
        try:
            yield f"postgresql://tuner:{PASSWORD}@127.0.0.1:{port}"
        finally:
            run("pg_ctl", "-m", "immediate", "stop")


@pytest.fixture
def postgres(postgres_server):
    import psycopg2

    name = f"test_{uuid4().hex}"
    connection = psycopg2.connect(f"{postgres_server}/postgres")
    connection.autocommit = True
    connection.cursor().execute(f"create database {name}")
    connection.close()
    return f"{postgres_server}/{name}"


@pytest.fixture
def password():
    return PASSWORD


@pytest.fixture(params=["journal", "postgres"])
def place(request, tmp_path):
    return tmp_path / "studies" / "fleet.log" if request.param == "journal" else request.getfixturevalue("postgres")
