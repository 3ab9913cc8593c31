invoke_model:
  prompt_template:
    - role: user
      content: "{question}. Explain {depth_level} as a {persona} in {tone} style."
  prompt_legend:
    question: {description: What to explain}
    depth_level: {description: How far to go into it}
    persona: {description: Who explains}
    tone: {description: How they sound}
  default_config:
    max_new_tokens: 50
