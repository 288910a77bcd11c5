import asyncio

from smg_grpc_servicer.tasks import Scope


async def fail():
    raise ValueError("late")


async def test_a_failure_goes_to_the_scopes_owner_and_its_tasks_end_with_it():
    failures = []
    scope = Scope(failures.append)
    sleeping = scope.start(asyncio.sleep(1000))
    await asyncio.wait([scope.start(fail())])
    assert list(map(str, failures)) == ["late"]
    scope.close()
    late = scope.start(asyncio.sleep(1000))
    await asyncio.wait([sleeping, late])
    assert (sleeping.cancelled(), late.cancelled(), len(failures)) == (True, True, 1)
