# The names that the released docs show to users. test_public_surface.py checks them. At a release, add the new ones,
# and remove those that have gone.

# Each is a flag of `farflung train` and a keyword of `farflung.train`.
settings: strategy optimizer lr param_groups clip_norm schedule warmup_steps warmup_epochs outage_probability outages
  model tokenizer lora init_from val_nodes bn_batches label_smoothing data data_dir partition subset val_split skip_test
  loader_workers pin_memory prefetch normalize image_size skip_bad_images augment crop_padding randaugment_depth
  randaugment_magnitude mixup num_nodes batch_size total_batch_size micro_batch_size drop_last shuffle steps_per_epoch
  seed edition max_steps epochs max_tokens schedule_steps schedule_epochs dtype autocast engine activation_checkpointing
  compile memory_check deterministic loss_scale loss_scale_growth loss_scale_backoff loss_scale_interval
  loss_scale_retries val_interval val_epochs val_at_start val_batch_size val_size target_accuracy target_loss bandwidth
  latency network step_time processes devices_per_node sharding mesh device backend timeout join nodes bind replay out
  progress log_interval log_nodes diagnostics_interval diagnostics_per_layer wandb wandb_project wandb_entity wandb_tags
  run_name export_nodes snapshot_interval profile tensorboard checkpoint_interval checkpoint_epochs checkpoint_steps
  checkpoint_seconds keep_checkpoints resume from_step

# Other flags, by command.
flags:
  train: --config
  resume: --max-steps --from-step --data-dir
  compare: --config --grid --seeds --alone
  tune: --config --grid --alone --trials --saving --search
  plan: --config --grid --parameters --json
  report: --out --target-accuracy --target-loss --bandwidth --latency --network --step-time
  recipes: ""
  replay: --out --data-dir
  coordinator: --bind --min-hosts --heartbeat-timeout --grace-period --fill-time

# The names that a setting takes.
choices:
  strategy: ddp fedavg diloco qsr sparta diloco-sparta streaming-diloco sparseloco muloco noloco scaffold demo dgc
    powersgd dpsgd qg-dsgdm async-diloco fedbuff decoupled-diloco
  optimizer: adamw adam sgd adagrad muon shampoo soap
  schedule: cosine constant linear rounded-cosine wsd steps every
  model: mlp cnn lenet5 resnet20 vit gpt
  data: fashion-mnist-sample fashion-mnist mnist cifar10 cifar100 imagenette fake image-folder parquet text
  partition: iid dirichlet shards by-source

# The dotted options of those. A strategy's and Shampoo's are the keywords of their classes.
options:
  optimizer adamw: weight_decay
  optimizer adam: weight_decay
  optimizer sgd: momentum weight_decay
  optimizer adagrad: weight_decay
  optimizer muon: weight_decay momentum use_muon
  schedule cosine: floor
  schedule linear: floor
  schedule rounded-cosine: base floor
  schedule wsd: decay floor
  schedule steps: epochs fractions divisor
  schedule every: epochs divisor
  model resnet20: norm
  model vit: patch_size width depth heads mlp_ratio dropout
  model gpt: width depth heads dropout
  lora 8: alpha dropout target_modules exclude_modules modules_to_save layers_to_transform bias use_rslora use_dora
  data imagenette: size
  data fake: shape classes samples
  data parquet: train_split val_split image_column label_column text_column context_length held_out
  data text: context_length held_out text_column token_type train_split val_split
  data owner/name: config train_split val_split image_column label_column text_column context_length held_out
  partition dirichlet: alpha equal_sizes
  partition shards: per_node

# Python's keywords, beside the settings.
keywords:
  farflung.DDP: compress shampoo_group_size shampoo_gather shampoo_gather_dtype
  farflung.DGC: density momentum nesterov weight_decay masking warmup_epochs steps_per_epoch warmup_steps
  farflung.DPSGD: topology weights gamma closing_rounds
  farflung.QSR: alpha power h warmup_h warmup_steps average_m average_v compress
  farflung.SCAFFOLD: h outer_lr weight_decay participation
  farflung.SPARTA: p interval selection delay
  farflung.AsyncDiLoCo: h grace compress density outer_lr outer_momentum period activation dynamic
  farflung.DeMo: chunk topk decay weight_decay
  farflung.DecoupledDiLoCo: h grace compress density quorum fragments pattern aggregate outer_lr outer_momentum
  farflung.DiLoCo: h outer_lr outer_momentum outer_nesterov outer_optimizer outer_schedule compress density aggregate
    fragments pattern delay mixing eager participation proximal
  farflung.DiLoCoSPARTA: h outer_lr outer_momentum outer_nesterov outer_optimizer outer_schedule compress density
    aggregate fragments pattern delay mixing eager participation proximal p interval selection
  farflung.FedAvg: h island_size weighted compress participation proximal
  farflung.FedBuff: h grace compress density buffer_size staleness_exponent outer_lr outer_momentum
  farflung.MuLoCo: h outer_lr outer_momentum outer_nesterov outer_optimizer outer_schedule compress density aggregate
    fragments pattern delay mixing eager participation proximal
  farflung.NoLoCo: h outer_lr outer_momentum
  farflung.PowerSGD: rank error_feedback warm_start uncompressed_steps min_compression_rate
  farflung.QGDSGDm: topology weights momentum buffer_decay nesterov weight_decay
  farflung.Range: low high log in_steps
  farflung.Shampoo: params lr beta1 beta2 beta3 epsilon bias_correction momentum dampening nesterov weight_decay
    decoupled_weight_decay max_preconditioner_dim merge_dims precondition_frequency start_preconditioning_step
    inv_root_override exponent_multiplier preconditioner_dtype method max_iterations tolerance order grafting
    grafting_beta2 grafting_epsilon
  farflung.SparseLoCo: h density chunk decay outer_lr
  farflung.StreamingDiLoCo: h outer_lr outer_momentum outer_nesterov outer_optimizer outer_schedule compress density
    aggregate fragments pattern delay mixing eager participation proximal
  farflung.load: folder model
  farflung.report: out
  farflung.train: train_data val_data loss collate callback
  farflung.wrap: model optimizer strategy clip_norm schedule_steps warmup_steps seed backend timeout join node num_nodes
    bind
  farflung.strategies.AsyncStrategy: h grace compress density
  farflung.strategies.Average: rounds island_size weighted
  farflung.strategies.Clip: per_root_of_nodes
  farflung.strategies.Every: h
  farflung.strategies.Fragments: count pattern most
  farflung.strategies.Graph: senders receivers weights part_of
  farflung.strategies.Merge: mixing
  farflung.strategies.Mix: topology weights
  farflung.strategies.OuterStep: optimizer lr schedule
  farflung.strategies.OuterSync: rounds fragments codec aggregator outer_step merge delay weighted participation
  farflung.testing.Layouts: processes
  farflung.testing.Sizes: num_nodes steps shapes itemsize
  farflung.testing.check_bytes: strategy bytes_per_node
  farflung.testing.check_layouts: strategy layouts
  farflung.testing.check_resume: strategy layouts
  farflung.testing.check_strategy: strategy bytes_per_node processes

# `ctx` is what a stage gets, and `wrap()` what that function returns.
attributes:
  farflung: __version__ AsyncDiLoCo BadInputError compare Comparison DDP DecoupledDiLoCo DeMo DGC DiLoCo DiLoCoSPARTA
    DPSGD FarflungError FedAvg FedBuff load MuLoCo NoLoCo plan PowerSGD QGDSGDm QSR Range report Result RunFailedError
    SCAFFOLD Shampoo SparseLoCo SPARTA StepInfo Strategy StreamingDiLoCo train tune Tuning wrap
  farflung.strategies: Aggregator AsyncStrategy Average Clip Codec Context Every Fragments Graph Learner MeanGradients
    Merge Mix OuterStep OuterSync Range Server Stage Step Strategy Update
  farflung.testing: check_bytes check_layouts check_resume check_strategy CHECKS Layouts Sizes
  farflung.QSR: round_length
  farflung.Comparison: rows metrics
  farflung.NoLoCo: pairs
  farflung.Result: model summary metrics
  farflung.Shampoo: updates state_bytes for_blocks
  farflung.StepInfo: weights step lr losses validation
  farflung.Strategy: stages identical default_lr default_optimizer own_update survives_outages search_space
  farflung.Tuning: best rows
  farflung.strategies.Aggregator: for_tensor coordinatewise needs_dense
  farflung.strategies.AsyncStrategy: start on_round_end on_arrival before_reply outer_step
  farflung.strategies.Clip: rests_at
  farflung.strategies.Codec: encode decode decay piecewise sparse feeds_back_mean
  ctx: seat log groups set_gradient present_anywhere missing sparing_missing sparing_unused present for_rows
    offer_gradients generator draw_positions step comm plan node_ids num_nodes lr params grads has_grad counts layout
    placement period findings apply_optimizer optimizers threads
  farflung.strategies.Graph: into leaving matrix
  farflung.strategies.Learner: id weights anchor steps state
  farflung.strategies.MeanGradients: rests_at
  farflung.strategies.Mix: rests_at
  farflung.strategies.OuterSync: ended prepare commit
  farflung.strategies.Server: step generator log num_nodes steps state
  farflung.strategies.Stage: start traffic_key rests_at elementwise works_on_shards state_name
  farflung.strategies.Step: traffic_key rests_at
  farflung.strategies.Update: node delta staleness
  ctx.comm: regroup among seat mean start_mean start_divisor ordered_mean mean_within_ gather gather_all
    start_gather_all start_reduce gather_in_groups all_to_all gather_from_first exchange mix_ catch_up start_total total
    exact_mean first copy_from run_ids ids num_nodes ledger
  ctx.layout: names shapes spans size views
  ctx.plan: seed clip_norm schedule_steps warmup_steps steps_per_epoch shard_sizes
  ctx.placement: total whole_layout own_positions
  ctx.optimizers: state
  wrap(): step consensus state_dict load_state_dict node num_nodes steps syncs bytes_sent_per_node

recipes: cnn-shampoo cnn-shampoo-original convnext-diloco convnext-diloco-original gpt-1000x gpt-200x gpt-diloco
  lenet5-1000x lenet5-200x lenet5-muon-1000x lenet5-muon-200x lenet5-tuned resnet20-gossip resnet20-gossip-original
  resnet50-imagenet resnet50-imagenet-original vit-qsr
