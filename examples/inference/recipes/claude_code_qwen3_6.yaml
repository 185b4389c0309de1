# Claude Code with Qwen/Qwen3.6-35B-A3B on SWE-bench Verified. The command is in docs/verl.md.
- name: swe_bench
  sandbox:
    provider: modal
    runtime_timeout: 7200
    sandbox_kwargs:
      memory_gb: 8
  agent:
    name: claude_code
    max_turns: 200
    run_timeout: 4800
    verbose: true
    model:
      temperature: 1.0
      top_p: 0.95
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
