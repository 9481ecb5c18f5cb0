//! The GPU fills a surface, the engine doubles it, and the GPU copies the result. Shared events order the three,
//! so the host waits only once. On a Mac: `cargo run --features metal --example metal`.

#[cfg(target_os = "macos")]
fn main() -> Result<(), Box<dyn std::error::Error>> {
    use anekit::engine::Engine;
    use anekit::{Device, Options, Runtime};
    use objc2_foundation::NSRange;
    use objc2_metal::{
        MTLBlitCommandEncoder, MTLCommandBuffer, MTLCommandEncoder, MTLCommandQueue, MTLCopyAllDevices,
        MTLDevice,
    };

    const ROWS: &str = "tensor<fp16, [1, 768, 1, 64]>";
    const BYTES: usize = 768 * 64 * 2;
    let engine = Engine::open(&Options::new().device(Device::Ane).runtime(Runtime::Client))?;
    let text =
        format!("program(1.3) {{ func main<ios18>({ROWS} x) {{ {ROWS} y = add(x = x, y = x); }} -> (y); }}");
    let request = engine.load(&text, &[])?.request()?;

    let gpu = MTLCopyAllDevices().firstObject().ok_or("there is no GPU")?;
    let (x, y) = (request.metal_buffer("x", &gpu)?, request.metal_buffer("y", &gpu)?);
    let event = gpu.newSharedEvent().ok_or("no event")?;
    let commands =
        gpu.newCommandQueue().and_then(|queue| queue.commandBuffer()).ok_or("no command buffer")?;

    let fill = commands.blitCommandEncoder().ok_or("no encoder")?;
    fill.fillBuffer_range_value(&x, NSRange::new(0, BYTES), 0x3c);
    fill.endEncoding();
    commands.encodeSignalEvent_value(event.as_ref(), 1);
    commands.encodeWaitForEvent_value(event.as_ref(), 2);
    let copy = commands.blitCommandEncoder().ok_or("no encoder")?;
    // SAFETY: both buffers hold that many bytes, and the events keep the engine away meanwhile.
    unsafe { copy.copyFromBuffer_sourceOffset_toBuffer_destinationOffset_size(&y, 0, &x, 0, BYTES) };
    copy.endEncoding();

    let pending = request.submit_between(&event, 1, 2)?;
    commands.commit();
    commands.waitUntilCompleted();
    // 0x3c3c is 1.0586 in fp16.
    let doubled = pending.wait()?.get("x")?.to_f32();
    assert!(doubled.iter().all(|&value| value == 2.0 * (1.0 + 60.0 / 1024.0)));
    println!("the GPU read {} from the engine", doubled[0]);
    Ok(())
}

#[cfg(not(target_os = "macos"))]
fn main() {
    eprintln!("this example needs a Mac");
}
