student: {edited_tokens: 5000, steps: 40, deferred: 0.5}
rounds:
- {steps: 0}
int8: true
distillation: {mode: none}
