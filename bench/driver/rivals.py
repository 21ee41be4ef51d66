"""The names under which contenders are compared. One with several ways to send counts with its best."""

TENSORPIPE = ("tensorpipe_tensor", "tensorpipe_payload")

RIVALS = {
    "TensorPipe": TENSORPIPE,
    "Thrift": ("thrift",),
    "gRPC": ("grpc",),
    "the best peer": (*TENSORPIPE, "thrift", "grpc"),
    "UCX": ("ucx", "ucx_cma", "ucx_copy"),
    "two memcpy": ("floor_memcpy",),
    "a spinning socket": ("floor_spinning",),
    "a bare pipe": ("bare_basic", "bare_mpt"),
}
