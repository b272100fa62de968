name: graphpass check
description: Fail if two ONNX models, or two folders of them, give different results.
inputs:
  reference:
    description: The original model or folder.
    required: true
  candidate:
    description: The model or folder to compare with it.
    default: ""
  args:
    description: Further flags of `graphpass check`, such as `--inputs x.npz --trust-library`.
    default: ""
outputs:
  verdict:
    description: One of match, mismatch, inconclusive, unchecked and error.
    value: ${{ steps.check.outputs.verdict }}
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v5
      with:
        python-version: "3.12"
        update-environment: false
    - id: check
      shell: bash
      # The inputs go by way of the environment, so that no shell reads them.
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        GRAPHPASS_REFERENCE: ${{ inputs.reference }}
        GRAPHPASS_CANDIDATE: ${{ inputs.candidate }}
        GRAPHPASS_ARGS: ${{ inputs.args }}
      # With -P, a package in the workspace cannot hide an installed one.
      run: |
        "$PYTHON" -P -m pip install --quiet "$GITHUB_ACTION_PATH"
        "$PYTHON" "$GITHUB_ACTION_PATH/tools/action.py"
