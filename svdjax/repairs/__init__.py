"""`repair` and `repair_model`. `pipeline.run_repair` is the procedure, in five stages:

1. validate: `preconditions` checks the inputs, and `problem` fits a linear probe to each layer.
2. propose: `candidates` lists heads, and `backbone_edits` edits the layers below the head.
3. evaluate: `evaluation` scores each candidate on the validation rows.
4. select: `selection` tests for a significant gain. `unvalidated` decides without validation rows.
5. apply: `head_accessor` writes the head into the pytree, and `report` describes the decision.
"""
