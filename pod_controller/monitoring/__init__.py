"""What a pod tells monitors. `meter` adds up modelled work, `snapshot` joins that with the state of
chips and jobs, and `prometheus` and `tpu_info` give it their tools' names. None of it asks a chip.
"""
