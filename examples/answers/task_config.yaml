# Questions that are graded by the agent's final answer. See "The agent's answer" in docs/tasks.md.
name: command
prompt_template:
  - role: user
    content: "{question} Use the shell to work it out, then call `finish` with only the numbers as the answer."
agent:
  tools: [stateful_shell, finish]
  max_steps: 10
