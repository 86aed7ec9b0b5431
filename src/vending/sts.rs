//! Credentials from STS AssumeRole, narrowed by a session policy.
//!
//! They are cached by every input and handed out only during the first half of their life.
//! Concurrent misses share one call, and a failure is never cached.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use aws_sdk_sts::config::retry::RetryConfig;
use aws_sdk_sts::config::timeout::TimeoutConfig;
use aws_sdk_sts::config::{BehaviorVersion, Region};
use aws_sdk_sts::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_sts::operation::assume_role::AssumeRoleError;
use moka::future::Cache;

use super::Access;
use super::lease::Lease;
use super::options::VendingOptions;
use super::policy::Policy;
use crate::error::{Error, Result};
use crate::storage::{Location, S3Settings};

/// An entry takes about 3 KiB.
const CACHED: u64 = 50_000;

/// MinIO narrows the caller's own rights and ignores the role, but the call must name one.
const NO_ROLE: &str = "arn:aws:iam::000000000000:role/pennon";

#[derive(Clone, PartialEq, Eq, Hash)]
struct Session {
    location: Location,
    access: Access,
    key_id: String,
    until: Option<SystemTime>,
}

#[derive(Clone)]
struct Issued {
    options: Arc<HashMap<String, String>>,
    half_life_at: SystemTime,
}

impl Issued {
    fn fresh_for(&self) -> Duration {
        let left = self.half_life_at.duration_since(SystemTime::now());
        left.unwrap_or_default()
    }
}

struct AtHalfLife;

impl moka::Expiry<Session, Issued> for AtHalfLife {
    fn expire_after_create(&self, _: &Session, issued: &Issued, _: Instant) -> Option<Duration> {
        Some(issued.fresh_for())
    }
}

pub(super) struct Sts {
    client: aws_sdk_sts::Client,
    role_arn: String,
    bucket: String,
    settings: S3Settings,
    seconds: i32,
    cache: Cache<Session, Issued>,
}

impl Sts {
    pub fn new(bucket: &str, settings: &S3Settings, options: &VendingOptions) -> Result<Self> {
        let seconds = i32::try_from(options.credential_ttl.as_secs()).unwrap_or(i32::MAX);
        if !(900..=43_200).contains(&seconds) {
            return Err(Error::invalid(
                "STS gives credentials for 15m to 12h; set --credential-ttl within that, or use \
                 --vending gateway",
            ));
        }
        let other_vendor = settings.endpoint.clone().filter(|_| !is_aws(settings));
        let role_arn = match &options.sts_role_arn {
            Some(arn) if arn.starts_with("arn:") => arn.clone(),
            None if other_vendor.is_some() => NO_ROLE.into(),
            _ => {
                return Err(Error::invalid(
                    "set --sts-role-arn to the role that may use the bucket, such as \
                     arn:aws:iam::123456789012:role/pennon-data",
                ));
            }
        };
        let timeouts = TimeoutConfig::builder()
            .connect_timeout(Duration::from_secs(2))
            .operation_attempt_timeout(Duration::from_secs(5))
            .operation_timeout(Duration::from_secs(10));
        let mut config = aws_sdk_sts::Config::builder()
            .behavior_version(BehaviorVersion::latest())
            .region(Region::new(settings.region.clone()))
            .credentials_provider(settings.credentials.clone())
            .retry_config(RetryConfig::standard().with_initial_backoff(Duration::from_millis(100)))
            .timeout_config(timeouts.build());
        config.set_endpoint_url(options.sts_endpoint.clone().map(String::from).or(other_vendor));
        Ok(Self {
            client: aws_sdk_sts::Client::from_conf(config.build()),
            role_arn,
            bucket: bucket.into(),
            settings: settings.clone(),
            seconds,
            cache: Cache::builder().max_capacity(CACHED).expire_after(AtHalfLife).build(),
        })
    }

    /// Credentials for a location, which end at `until` if that is given.
    pub async fn vend(
        &self,
        location: &Location,
        access: Access,
        key_id: &str,
        until: Option<SystemTime>,
    ) -> Result<Arc<HashMap<String, String>>> {
        let session = Session { location: location.clone(), access, key_id: key_id.into(), until };
        match self.cache.get(&session).await {
            Some(issued) if !issued.fresh_for().is_zero() => return Ok(issued.options),
            // The cache's clock stands still while the machine sleeps.
            Some(_) => self.cache.invalidate(&session).await,
            None => {}
        }
        // Boxed, so that a hit does not carry the SDK's large future.
        let issue = Box::pin(self.assume_role(&session));
        let issued = self.cache.try_get_with_by_ref(&session, issue).await;
        Ok(issued.map_err(Arc::unwrap_or_clone)?.options)
    }

    async fn assume_role(&self, session: &Session) -> Result<Issued> {
        let S3Settings { endpoint, region, virtual_hosted, .. } = &self.settings;
        let (partition, domain) = match region {
            _ if !is_aws(&self.settings) => ("aws", ""),
            region if region.starts_with("cn-") => ("aws-cn", "amazonaws.com.cn"),
            region if region.starts_with("us-gov-") => ("aws-us-gov", "amazonaws.com"),
            _ => ("aws", "amazonaws.com"),
        };
        let policy = Policy {
            partition,
            bucket: &self.bucket,
            prefix: session.location.path().as_ref(),
            access: session.access,
            until: session.until,
            kms: is_aws(&self.settings),
        };
        let issued_at = SystemTime::now();
        let call = self.client.assume_role();
        let reply = call
            .role_arn(&self.role_arn)
            .role_session_name(session_name(&session.key_id))
            .duration_seconds(self.seconds)
            .policy(policy.render()?)
            .send()
            .await
            .map_err(|error| failure(&error))?;
        let unusable = || Error::Unavailable("STS answered without usable credentials".into());
        let given = reply.credentials.ok_or_else(unusable)?;
        let end = SystemTime::try_from(given.expiration).ok();
        let end = end.filter(|end| *end > issued_at).ok_or_else(unusable)?;
        let regional = format!("https://s3.{region}.{domain}");
        let lease = Lease {
            access_key_id: given.access_key_id,
            secret_access_key: given.secret_access_key,
            session_token: given.session_token,
            endpoint: endpoint.as_deref().unwrap_or(&regional),
            region,
            virtual_hosted: *virtual_hosted && endpoint.is_some(),
            issued_at,
            expires_at: session.until.map_or(end, |until| until.min(end)),
        };
        Ok(Issued {
            half_life_at: issued_at + lease.life() / 2,
            options: Arc::new(lease.into_options()),
        })
    }
}

fn is_aws(settings: &S3Settings) -> bool {
    let endpoint = settings.endpoint.as_ref();
    endpoint.is_none_or(|url| url.contains(".amazonaws.com"))
}

/// The name under which the cloud's audit log shows the holder.
fn session_name(key_id: &str) -> String {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "_+=,.@-".contains(c);
    let id = key_id.chars().map(|c| if allowed(c) { c } else { '_' });
    "pennon-".chars().chain(id).take(64).collect()
}

fn failure(error: &SdkError<AssumeRoleError>) -> Error {
    if matches!(error.code(), Some("Throttling" | "ThrottlingException")) {
        return Error::Throttled("STS is limiting this server's calls; try again shortly".into());
    }
    // Not the `Debug` form, which has the raw reply and so perhaps credentials.
    let first: &dyn std::error::Error = error;
    let causes = std::iter::successors(Some(first), |cause| cause.source());
    let causes: Vec<String> = causes.map(ToString::to_string).collect();
    Error::Unavailable(format!("STS AssumeRole failed: {}", causes.join(": ")))
}
