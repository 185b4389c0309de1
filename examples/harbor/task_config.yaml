# Each task brings its own image, timeouts, resources and network setting. See docs/harbor.md.
- name: harbor
  sandbox:
    provider: docker
  agent:
    name: react
    max_steps: 100
    model:
      temperature: 0.8
      max_total_tokens: 65536
  prompt_template:
    - role: system
      content: >-
        You work in a Linux terminal, and nobody answers questions. Do the task, check the result, and then submit.
        Hidden tests look at the machine as you leave it, running programs included.
    - role: user
      content: "{instruction}"
