# Codex on SWE-bench. To run on this machine instead of Modal: --set sandbox.provider=docker
- name: swe_bench
  sandbox:
    provider: modal
    runtime_timeout: 7200
    sandbox_kwargs:
      memory_gb: 8
  agent:
    name: codex
    run_timeout: 4800
    model:
      max_total_tokens: 131072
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
