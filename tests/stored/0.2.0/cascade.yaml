student: {steps: 40, edited_tokens: 5000, deferred: 0.5}
int8: true
