# ReAct, trained on SWE-rebench and validated on SWE-bench Verified by grpo.sh, which sets the sampling values.
- &training
  name: swe_rebench
  sandbox:
    provider: modal
  agent:
    name: react
    max_steps: 100
    tools:
      - name: str_replace_editor
      - name: stateful_shell
        command_timeout: 180
        env_vars:
          PIP_PROGRESS_BAR: "off"
          PAGER: "cat"
          TQDM_DISABLE: "1"
          GIT_PAGER: "cat"
      - name: submit
  prompt_template:
    - role: system
      content: >-
        You are a software engineer who resolves issues in Python repositories. You work through the tools that you
        are given, and nobody is there to answer questions. Every reply of yours must call a tool.
    - role: user
      content: |
        The repository {repo} is checked out in /testbed, and its Python environment is active in your shell.
        Resolve this issue:

        <issue>
        {problem_statement}
        </issue>

        1. Find the code concerned, and reproduce the problem with a short script.
        2. Fix the cause in the source, with the smallest change that also covers related cases.
        3. Run your script again, and the existing tests of the code that you changed.
        4. Call submit.

        Your change will be graded by tests that you cannot see. Changes to tests and test settings do not count.
- <<: *training
  name: swe_bench
