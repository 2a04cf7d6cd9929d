"""Shorthand for the bus tests."""

from tests.waiting import until


def numbered(*bounds):
    return [(b"key%d" % n, b"%d" % n, []) for n in range(*bounds)]


def values(records):
    return sorted(int(record.value) for record in records)


async def receive(consumer, count):
    records = []

    async def enough():
        records.extend(await consumer.poll(0.2))
        return len(records) >= count

    await until(enough, message=f"{count} records")
    return records


async def commit_all(consumer, records):
    await consumer.commit({record.partition: record.offset + 1 for record in records})
