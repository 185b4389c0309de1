import json

import pytest

from tests.support.runs import Workspace
from uni_agent.batch.job import Job
from uni_agent.batch.manifest import check_resumable
from uni_agent.errors import BadInput
from uni_agent.results.journal import Run


def planned(space, **given):
    job = Job.of({"data_path": space.data, "task_config": space.config, **given})
    with job.plan(job.service()) as plan:
        return plan, job.about(plan)


def test_secrets_in_the_config_are_not_stored(tmp_path):
    variables = {"HF_TOKEN": "s3cret", "PIP_INDEX_URL": "https://me:s3cret@index.example/simple", "PAGER": "cat"}
    agent = {"model": {"api_key": "s3cret"}, "tools": [{"name": "stateful_shell", "env_vars": variables}]}
    _, about = planned(Workspace(tmp_path, config={"name": "command", "agent": agent}), base_url="http://localhost")
    text = json.dumps(about)
    assert "s3cret" not in text and "@index.example/simple" in text and '"PAGER": "cat"' in text


@pytest.mark.parametrize("name", ["tool_parser", "max_model_len", "chat_template"])
def test_a_changed_gateway_setting_is_refused_on_resume(tmp_path, name):
    space, template = Workspace(tmp_path), tmp_path / "template.jinja"
    template.write_text("one")
    given = {"model_path": "m", "tool_parser": "hermes", "max_model_len": 100, "chat_template": template}
    plan, about = planned(space, **given)
    run = Run("r", plan.rows, about=about)
    check_resumable(run, planned(space, **given, gateway_count=2)[1]["manifest"], plan, 1)
    if name == "chat_template":
        template.write_text("two")
    else:
        given[name] = {"tool_parser": "qwen3_coder", "max_model_len": 200}[name]
    with pytest.raises(BadInput, match=f"gateway.{name}"):
        check_resumable(run, planned(space, **given)[1]["manifest"], plan, 1)


def test_a_run_stored_with_the_old_default_parser_resumes_with_no_flag(tmp_path):
    space = Workspace(tmp_path)
    plan, about = planned(space, model_path="m", tool_parser="qwen3_coder")
    unset = planned(space, model_path="m")[1]["manifest"]
    assert about["manifest"]["gateway"] != unset["gateway"]
    check_resumable(Run("r", plan.rows, about=about), unset, plan, 1)
