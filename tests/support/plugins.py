"""A task that is graded by its patch, whose grading can be made to fail from outside."""

from pathlib import Path

from uni_agent.errors import Fault, Kind
from uni_agent.tasks import Grade, Task


class PatchTask(Task):
    """The patch is the content of /testbed/answer. Grading faults while the file `metadata.outages` has lines."""

    graded_by_patch = True

    async def take_patch(self, sandbox):
        return (await sandbox.exec("cat /testbed/answer 2>/dev/null")).output

    async def grade(self, sandbox, patch):
        outages = Path(self.metadata.outages)
        if left := outages.read_text():
            outages.write_text(left[1:])
            raise Fault(Kind.SANDBOX_DIED, "gone")
        fresh = not (await sandbox.exec("test -e /testbed/answer")).ok
        return Grade(fresh and patch.decode().strip() == self.metadata.expected)
