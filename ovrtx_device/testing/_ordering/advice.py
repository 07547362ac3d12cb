"""The "Fix:" text for each kind of faulty hand-off. The simulation and the checker both use it."""

from __future__ import annotations

HOLD_THE_BUFFER = (
    "Wait for the operation before you refill its data, and refill on the stream that was given as cuda_stream. "
    "Or let a BufferedBinding rotate the buffers."
)
WAIT_FOR_THE_READ = "Wait for the read, and use dest on its cuda_stream."
WAIT_FOR_THE_OPERATION = (
    "Call wait() on the operation. If it is dropped without a wait, ovrtx blocks, and any error from it is lost."
)
MAP_ON_YOUR_GPU = (
    'Map with device_id=device.ordinal, where device = resolve_device(...). A bare "cuda" is Warp\'s current GPU, '
    "and device_id defaults to 0. map_attribute_for_warp_writes does this."
)
UNMAP_THE_ATTRIBUTE = (
    "Unmap it in a `finally`, or use map_attribute_for_warp_writes. "
    "A mapping that is garbage collected is committed with no fence."
)
MAP_AGAIN = "Unmapping frees the memory. Map again for each frame."
WAIT_FOR_THE_RENDER = (
    "Map with sync_stream=stream_handle(device), or with sync_stream=0 and then call wait(). "
    "map_render_var_for_warp_reads does this."
)
PIN_THE_PRODUCT = (
    "Author `uint[] deviceIds = [ordinal]` on the RenderProduct before the scene is loaded, and create the renderer "
    "with active_cuda_gpus set to that GPU. Without them ovrtx chooses the GPU."
)
KEEP_A_VIEW = "Keep a view of the mapping, and not only its address, while you read it."
UNMAP_THE_RENDER_VAR = "Unmap it in a `finally`, or use map_render_var_for_warp_reads."

WAIT_FOR_THE_STAGE_WRITE = (
    "Call wait() on the write's operation before you refill its tensors, and with an availability_event wait for "
    "that event too. Or let a StageWriter rotate the buffers."
)
WAIT_FOR_THE_STAGE_OPERATION = (
    "Call wait() on the operation. Only wait() reports a failure, and the inputs must stay alive until it returns."
)
WAIT_FOR_THE_STAGE_READ = (
    "Once fetch_next() has returned the group, wait for the placement's availability_event, or work on its stream."
)
FINISH_BEFORE_THE_RELEASE = (
    "A read group is valid only until release_group, which takes no fence. Copy what you need, and call "
    "wp.synchronize_stream(stream) before you release it. ovrtx_device.stage.read_attribute does this."
)
PLACE_ON_YOUR_GPU = "Pass placement=ovstage.Placement(2, device.ordinal), where device = resolve_device(...)."
_OTHER_STREAM = (
    "The fence does not cover the work, which probably ran on another stream. Put wp.ScopedStream outside the "
    "hand-off, or give it sync_exit=True."
)


def fence_advice(argument: str, stream: int | None, event: int | None, helper: str) -> str:
    """Return the fix for a hand-off to ovrtx whose fence did not cover the user's work."""
    if stream:
        return (
            f"{_OTHER_STREAM} If you pass {argument}= yourself, read stream_handle(device) at the hand-off rather than "
            "keeping it."
        )
    if event:
        return f"{_OTHER_STREAM} If the event is your own, record it after the work, on the stream that does it."
    if stream == 0:
        return (
            "Handle 0 is the default stream to Warp and torch. To ovrtx it means no fence, and that stream is 1. "
            f"Pass {argument}=stream_handle(device), or use {helper}."
        )
    return (
        f"Pass {argument}=stream_handle(device), or use {helper}; leaving a `with` block sends no fence. "
        "On a real GPU the default stream can hide this, but ovrtx does not promise to work on it."
    )


def stage_fence_advice(stream: int | None, event: int | None) -> str:
    """Return the fix for a hand-off to ovstage whose fence did not cover the user's work."""
    if stream or event:
        return fence_advice("cuda_stream", stream, event, "ovrtx_device.stage.StageWriter")
    return (
        "Pass cuda_stream=stream_handle(device), read after the fill and while the fill's stream is current; "
        "0 and None mean no fence. Or write through ovrtx_device.stage.StageWriter."
    )
