"""Why a model is sure or unsure of an answer, by exact ablations; and answering under an intervention.

explainer  `explain` and `generate`
target     which token is explained, and against which rival
ablation   the effects of words, heads and layers
controls   the strongest parts together, beside random ones
direct     `direct_effects`: what each part adds straight to a logit
entropy    `entropy_neurons`
result     `Explanation`, whose `view` and `figure` need no torch
"""
