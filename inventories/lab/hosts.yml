# An ordinary Ansible inventory. Put in your Sparks' addresses; the first is rank 0 and serves the API.
# A name that ssh already knows, from DNS or ~/.ssh/config, needs no ansible_host.
# A cluster is one to eight hosts. To grow or shrink it, edit this list and run deploys/serve.py.
sparks:
  hosts:
    spark-1: {ansible_host: 192.0.2.11}
    spark-2: {ansible_host: 192.0.2.12}
    spark-3: {ansible_host: 192.0.2.13}
    spark-4: {ansible_host: 192.0.2.14}
