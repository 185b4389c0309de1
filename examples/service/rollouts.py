"""Eight rollouts of each of ten small tasks. The model is the one at BASE_URL, with MODEL and API_KEY."""

import asyncio

import uni_agent


def row(number):
    task = {"name": "command", "metadata": {"instance_id": f"square-{number}", "verify": f"grep -qx {number**2} out"}}
    return {"prompt": f"Write {number} squared into the file out.", "extra_info": {"tools_kwargs": {"task": task}}}


async def main():
    async with uni_agent.Service({"name": "command"}, concurrency=32) as service:
        async for rollout in service.rollouts(map(row, range(10)), n=8):
            tokens = [rollout.record["usage"][name] for name in ("prompt_tokens", "completion_tokens")]
            print(rollout.instance_id, rollout.index, rollout.reward, *tokens)


asyncio.run(main())
