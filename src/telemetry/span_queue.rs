//! Finished spans, which the OpenTelemetry SDK queues and gathers into batches on a thread of its own.

use std::time::Duration;

use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::{
    error::OTelSdkResult,
    trace::{
        BatchConfigBuilder, BatchSpanProcessor, Sampler, SdkTracer, SdkTracerProvider, SpanData,
        SpanExporter, SpanLimits,
    },
};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

/// Past this many unsent spans new ones are dropped.
pub const MAX_QUEUED_SPANS: usize = 4096;
const MAX_BATCH_SPANS: usize = 2048;
const EXPORT_INTERVAL: Duration = Duration::from_millis(500);

pub struct SpanQueue {
    /// Declared first so that it is dropped first, because dropping the provider waits for its thread.
    batches: mpsc::Receiver<Batch>,
    provider: SdkTracerProvider,
}

/// The next batch is not made until this one is dropped.
pub struct Batch {
    pub spans: Vec<SpanData>,
    _in_flight: oneshot::Sender<()>,
}

impl SpanQueue {
    /// Returns a tracer that samples every span, and the queue that its finished spans go to.
    pub fn new() -> (SdkTracer, Self) {
        let (sender, batches) = mpsc::channel(1);
        let config = BatchConfigBuilder::default()
            .with_max_queue_size(MAX_QUEUED_SPANS)
            .with_max_export_batch_size(MAX_BATCH_SPANS)
            .with_scheduled_delay(EXPORT_INTERVAL)
            .build();
        // Set everything explicitly, since the SDK takes any missing setting from an `OTEL_*` variable.
        let provider = SdkTracerProvider::builder()
            .with_span_processor(BatchSpanProcessor::new(Handover(sender), config))
            .with_sampler(Sampler::AlwaysOn)
            .with_span_limits(SpanLimits::default())
            .build();
        (provider.tracer(env!("CARGO_PKG_NAME")), Self { batches, provider })
    }

    /// Returns the next batch. After `stop` it returns the remaining spans without delay, and then None.
    pub async fn next(&mut self, stop: &CancellationToken) -> Option<Batch> {
        if let Some(batch) = stop.run_until_cancelled(self.batches.recv()).await {
            return batch;
        }
        // With a zero timeout, this only tells the SDK's thread to flush the queue and end.
        self.provider.shutdown_with_timeout(Duration::ZERO).ok();
        self.batches.recv().await
    }
}

/// Passes each batch from the SDK's thread, which has no Tokio runtime, to the task that sends it.
#[derive(Debug)]
struct Handover(mpsc::Sender<Batch>);

impl SpanExporter for Handover {
    async fn export(&self, spans: Vec<SpanData>) -> OTelSdkResult {
        let (_in_flight, dropped) = oneshot::channel();
        self.0.send(Batch { spans, _in_flight }).await.ok();
        dropped.await.ok();
        Ok(())
    }
}
