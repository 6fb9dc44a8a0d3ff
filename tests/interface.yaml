# What users may rely on. `python -m tests.interface` adds what is new; nothing that was released may go.
# 1:name is the first positional argument, ! marks a required one, and = a choice.
Abstention: min_precision min_score out_of_scope_rows precision_bound rows shown
AuditResult: beats_constant confusions examples metrics model positive_label suspects task too_rare
Breakdown: backward_ms communicate_ms decode_ms encode_ms forward_ms optimizer_ms
BuildResult: after agreement all_deferred_per_second baseline before candidates cascade_curve compressed
  deferred drop_interval drop_metric finetune heads held_out_texts int8 layers method metrics_after_cleaning
  metrics_before_cleaning original rare_classes search speedup steps target_met test_drop_interval train_seconds
  widths
Candidate: accepted name score speedup steps
CascadePoint: deferred score speedup
CheckResult: conflicts duplicates examples label_column labels left_out overlap share_too_long task text_columns
  tokens too_long_are_cut values warnings
ClassChange: against_f1 count f1
CompressResult: after agreement all_deferred_per_second baseline before candidates cascade_curve compressed
  deferred drop_interval drop_metric heads held_out_texts int8 layers method metrics_after_cleaning metrics_before_cleaning
  original rare_classes search speedup steps target_met test_drop_interval train_seconds widths
Difference: examples interval metric value
EmbedResult: dimensions examples pooling vectors
EntitiesPrediction: entities
Entity: end label score start text
EvaluateResult: abstention against backend beats_constant broken broken_rows calibration_error classes
  difference examples fixed fixed_rows metrics positive_label trained_on unseen_difference unseen_metrics
ExchangeTiming: break_even_mbit breakdown bytes_per_step name overlap predicted_step_ms step_ms
ExportResult: bytes format relative_error
FinetuneResult: abstention beats_constant best_step calibration_error corpus_sample examples_per_second
  exchange folds metrics metrics_by_file positive_label processes start_metrics steps test_calibration_error
  test_metrics tokens_per_second train_seconds
Forecast: bandwidth_mbit processes step_ms
GradientExchange: close last_step load_state_dict state_dict
GradientExchange.__init__: 1:model! 2:name exact loss_scale overlap seed timeout
GradientExchange.close: ''
GradientExchange.load_state_dict: 1:state!
GradientExchange.state_dict: ''
LabelScore: label score
LabelsPrediction: labels scores
LinearBaseline: score test_score texts_per_second training_share
Measurement: abstention beats_constant bytes calibration_error corpus_sample examples_per_second latency_ms
  metrics metrics_by_file positive_label test_calibration_error test_metrics texts_per_second
Prediction: abstain label score
Predictions: to_dicts to_frame to_json
Predictions.__init__: 1:answers 2:columns
Predictions.to_dicts: ''
Predictions.to_frame: ''
Predictions.to_json: ''
Predictor: labels predict task
Predictor.predict: 1:texts! encoding layout no_header text top_k
PretrainResult: abstention beats_constant best_step calibration_error corpus_sample examples_per_second
  exchange folds metrics metrics_by_file positive_label processes start_metrics steps test_calibration_error
  test_metrics tokens tokens_by_objective tokens_per_second train_seconds unigram_entropy
ProfileResult: bandwidth_mbit batch_size device exchanges forecasts latency_ms model parameters processes
  reason recommended recommended_overlap tokens_per_step
QuerySide: kept metrics needed original_per_second per_second shipped test_metrics
SearchScores: cosine documents measure queries query_side
Shape: bits density heads hidden_size vocab_size weights_bytes widths
TextEncoder: embed forward save
TextEncoder.__init__: 1:model! mask_share max_length max_predictions pooling
TextEncoder.embed: 1:texts!
TextEncoder.forward: 1:texts!
TextEncoder.save: 1:folder!
TextModel: embed rerank
TextModel.embed: 1:texts! 2:query
TextModel.rerank: 1:query! 2:texts!
TopLabelsPrediction: labels scores top
TopPrediction: abstain label score top
ValuePrediction: value
audit: 1:data! classes config device encoding label layout max_length model no_header out! overwrite separator
  task text
bertsmith: Abstention AuditResult BuildResult CheckResult CompressResult EmbedResult EntitiesPrediction
  Entity EvaluateResult ExportResult FinetuneResult GradientExchange InputError LabelScore LabelsPrediction
  Measurement Prediction Predictions PretrainResult ProfileResult TextEncoder TopLabelsPrediction TopPrediction
  ValuePrediction audit build check compress embed evaluate export finetune load predict pretrain profile
  serve
bertsmith audit: --classes --config --device --encoding --help --json --label --layout --max-length --model
  --no-header --out --overwrite --separator --task --text -h 1:data
bertsmith build: --accumulate --batch-size --bucket-mb --classes --clip --compile --compress-minutes --compress-steps
  --config --device --distill --dropout --encoding --epochs --eval --eval-every --exchange --freeze --from-scratch
  --head-init --help --json --label --label-smoothing --layer-decay --layout --lr --matryoshka --max-drop
  --max-length --method --min-precision --minutes --model --negatives --new-head --no-bias-correction
  --no-header --no-overlap --out --out-of-scope --overlap --overwrite --patience --precision --processor
  --recipe --report-examples --save-every --schedule --seed --separator --speedup --split-text --steps
  --student --task --teacher --temperature --test --text --timeout --track --unlabelled --upload --vocab-size
  --warmup --weight-decay --workers -h 1:data
bertsmith check: --classes --config --encoding --eval --help --json --label --layout --max-length --model
  --no-header --seed --separator --split-text --task --test --text -h 1:data
bertsmith compress: --accumulate --batch-size --bucket-mb --classes --clip --compile --config --device
  --distill --dropout --encoding --epochs --eval --eval-every --exchange --help --json --label --layer-decay
  --layout --lr --max-drop --max-length --method --min-precision --minutes --no-bias-correction --no-header
  --no-overlap --out --out-of-scope --overlap --overwrite --patience --precision --processor --recipe
  --report-examples --save-every --schedule --seed --separator --speedup --steps --student --task --teacher
  --temperature --test --text --timeout --track --unlabelled --upload --vocab-size --warmup --weight-decay
  --workers -h 1:model 2:data
bertsmith embed: --config --device --encoding --help --json --max-length --no-header --out --overwrite
  --pooling --prompt --prompt-name --text -h 1:model 2:data
bertsmith evaluate: --against --backend --classes --config --device --encoding --help --json --label --layout
  --max-length --no-header --out --overwrite --separator --task --text -h 1:model 2:data
bertsmith export: --config --format --help --int8 --json --out --overwrite --pooling --processor --task
  --upload -h 1:model
bertsmith finetune: --accumulate --batch-size --bucket-mb --classes --clip --compile --config --device
  --dropout --encoding --epochs --eval --eval-every --exchange --freeze --from-scratch --head-init --help
  --json --label --label-smoothing --layer-decay --layout --lr --matryoshka --max-length --min-precision
  --minutes --model --negatives --new-head --no-bias-correction --no-header --no-overlap --out --out-of-scope
  --overlap --overwrite --patience --precision --report-examples --save-every --schedule --seed --separator
  --split-text --steps --task --test --text --timeout --track --unlabelled --upload --warmup --weight-decay
  --workers -h 1:data
bertsmith predict: --backend --classes --config --device --encoding --help --json --label --layout --max-length
  --no-header --out --overwrite --separator --task --text --top-k -h 1:model 2:data
bertsmith pretrain: --accumulate --always-mlm --batch-size --bucket-mb --checkpoint-activations --clip
  --code-offset --codes --compile --config --device --documents --dropout --encoding --epochs --eval --eval-every
  --exchange --help --json --layer-decay --lr --mask-share --mask-unit --max-length --max-predictions
  --minutes --model --no-always-mlm --no-aux --no-bias-correction --no-header --no-overlap --objectives
  --out --overlap --overwrite --patience --precision --rg-temperature --save-every --schedule --seed --sentences
  --size --steps --store --task-embeddings --task-schedule --test --text --timeout --tokenizer --tokens
  --track --train-vectors --upload --vectors --vectors-index --vocab --vocab-size --warmup --weight-decay
  --workers -h 1:corpus
bertsmith profile: --accumulate --batch-size --bucket-mb --classes --config --device --dropout --encoding
  --exchanges --freeze --help --json --label --layout --length --max-length --model --no-header --out
  --overwrite --precision --rounds --separator --steps --task --text --timeout --upload --workers -h 1:data
bertsmith serve: --backend --config --device --help --host --json --max-client-batch-size --max-concurrent-requests
  --max-length --payload-limit --port --task -h 1:model
build: 1:data! accumulate batch_size bucket_mb classes clip compile compress_minutes compress_steps config
  device distill dropout encoding epochs eval eval_every exchange freeze from_scratch head_init label
  label_smoothing layer_decay layout lr matryoshka max_drop max_length method min_precision minutes model
  negatives new_head no_bias_correction no_header out! out_of_scope overlap overwrite patience precision
  processor recipe report_examples save_every schedule seed separator speedup split_text steps student
  task teacher temperature test text timeout track unlabelled upload vocab_size warmup weight_decay workers
check: 1:data! classes config encoding eval label layout max_length model no_header seed separator split_text
  task test text
choices: backend=onnx backend=torch distill=full distill=hidden distill=layerwise distill=logits distill=none
  documents=auto documents=blocks documents=files documents=lines format=onnx format=transformers head_init=probe
  head_init=random layout=ag-news layout=ag-news-pair layout=cola layout=dbpedia layout=imdb layout=mnli
  layout=mrpc layout=qnli layout=qqp layout=rte layout=sogou layout=sst2 layout=stsb layout=trec layout=yahoo
  layout=yelp mask_unit=span mask_unit=token mask_unit=word method=auto method=cascade method=prune method=student
  pooling=first pooling=mean pooling=projection precision=auto precision=bf16 precision=fp16 precision=fp32
  processor=any processor=vnni schedule=constant schedule=cosine schedule=exponential schedule=linear
  schedule=wsd sentences=lines sentences=split size=base size=medium size=mini size=notes size=small size=tiny
  task=classification task=embedding task=multilabel task=ranking task=regression task=tagging task_schedule=alternating
  task_schedule=continual task_schedule=incremental task_schedule=sum track=comet track=mlflow track=tensorboard
compress: 1:model! 2:data! accumulate batch_size bucket_mb classes clip compile config device distill
  dropout encoding epochs eval eval_every exchange label layer_decay layout lr max_drop max_length method
  min_precision minutes no_bias_correction no_header out! out_of_scope overlap overwrite patience precision
  processor recipe report_examples save_every schedule seed separator speedup steps student task teacher
  temperature test text timeout track unlabelled upload vocab_size warmup weight_decay workers
embed: 1:model! 2:data! config device encoding max_length no_header out overwrite pooling prompt prompt_name
  text
evaluate: 1:model! 2:data! against backend classes config device encoding label layout max_length no_header
  out overwrite separator task text
export: 1:model! config format int8 out! overwrite pooling processor task upload
finetune: 1:data! accumulate batch_size bucket_mb classes clip compile config device dropout encoding
  epochs eval eval_every exchange freeze from_scratch head_init label label_smoothing layer_decay layout
  lr matryoshka max_length min_precision minutes model negatives new_head no_bias_correction no_header
  out! out_of_scope overlap overwrite patience precision report_examples save_every schedule seed separator
  split_text steps task test text timeout track unlabelled upload warmup weight_decay workers
load: 1:model! backend device max_length task
predict: 1:model! 2:data! backend classes config device encoding label layout max_length no_header out
  overwrite separator task text top_k
pretrain: 1:corpus! accumulate always_mlm batch_size bucket_mb checkpoint_activations clip code_offset
  codes compile config device documents dropout encoding epochs eval eval_every exchange layer_decay lr
  mask_share mask_unit max_length max_predictions minutes model no_aux no_bias_correction no_header objectives
  out! overlap overwrite patience precision rg_temperature save_every schedule seed sentences size steps
  store task_embeddings task_schedule test text timeout tokenizer tokens track train_vectors upload vectors
  vectors_index vocab vocab_size warmup weight_decay workers
profile: 1:data accumulate batch_size bucket_mb classes config device dropout encoding exchanges freeze
  label layout length max_length model no_header out! overwrite precision rounds separator steps task
  text timeout upload workers
serve: 1:model! backend config device host max_client_batch_size max_concurrent_requests max_length payload_limit
  port task
