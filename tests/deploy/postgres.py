"""Throwaway databases on a PostgreSQL server."""

import secrets
from contextlib import contextmanager

import psycopg
from sqlalchemy import make_url


@contextmanager
def new_database(server_url):
    name = f"test_{secrets.token_hex(6)}"
    with psycopg.connect(server_url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        try:
            yield make_url(server_url).set(database=name).render_as_string(hide_password=False)
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")
