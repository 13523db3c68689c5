"""A run's recent values are packed."""

import struct

import msgpack
import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

runs = sa.table("runs", sa.column("id", sa.Text()), sa.column("recent", sa.LargeBinary()))


def upgrade() -> None:
    connection = op.get_bind()
    for run_id, recent in connection.execute(sa.select(runs)).all():
        signals = msgpack.unpackb(recent).items()
        packed = {name: b"".join(struct.pack("<qd", *point) for point in points) for name, points in signals}
        connection.execute(runs.update().where(runs.c.id == run_id).values(recent=msgpack.packb(packed)))
