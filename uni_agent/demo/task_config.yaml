name: command
eval_timeout: 120
agent:
  name: react
  max_steps: 20
  run_timeout: 900
prompt_template:
  - role: system
    content: You fix bugs in small Python projects. Read the code, change it, try it, and then call submit.
  - role: user
    content: |
      The project is in /testbed. A user reports:

      {problem_statement}
