# Claude Code, trained on SWE-rebench and validated on SWE-bench Verified by grpo.sh, which sets the sampling values.
- &training
  name: swe_rebench
  sandbox:
    provider: modal
    sandbox_kwargs:
      memory_gb: 8
  agent:
    name: claude_code
    max_turns: 100
    run_timeout: 4800
  prompt_template:
    - role: user
      content: |
        The repository {repo} is checked out in /testbed, and its Python environment is active in your shell.
        Resolve this issue:

        <issue>
        {problem_statement}
        </issue>

        Reproduce the problem, fix its cause in the source, and run the existing tests of the code that you changed.
        Leave your change in the working tree. Nobody is there to answer questions, and there is no network.

        Your change will be graded by tests that you cannot see. Changes to tests and test settings do not count.
- <<: *training
  name: swe_bench
