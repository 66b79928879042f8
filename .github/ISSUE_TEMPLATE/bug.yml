name: Bug report
description: Something failed, or gave a wrong result
labels: [bug]
body:
  - type: textarea
    id: what
    attributes:
      label: What happened?
      description: Say what you did, and what you expected. Name the models and LoRAs, with links if they are public.
    validations:
      required: true
  - type: textarea
    id: report
    attributes:
      label: The node's report
      description: Unfold the report at the bottom of the node, and paste all of it. Take out any name or path that is private.
      render: text
  - type: input
    id: weightloom
    attributes:
      label: Weightloom's version
      description: ComfyUI-Manager shows it. It is also in the pack's pyproject.toml.
    validations:
      required: true
  - type: input
    id: comfyui
    attributes:
      label: ComfyUI's version, and its frontend's
      description: Both are under Settings, About.
    validations:
      required: true
  - type: textarea
    id: card
    attributes:
      label: The GPU check
      description: |
        For a crash or a wrong picture. It needs a git clone of Weightloom, and uses none of your models.
        Close ComfyUI, run this in the portable build's top folder, and paste all that it prints:

        `python_embeded\python.exe -s ComfyUI\custom_nodes\weightloom\scripts\card_check.py`
      render: text
