# Every other layer of a six-layer model, such as MiniLM-L6 or DistilBERT, in int8.
layers: [1, 3, 5]
int8: true
training: {lr: 2e-4}
