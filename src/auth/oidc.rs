//! Callers who bring a JWT from an OpenID Connect provider.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use chrono::{DateTime, Utc};
use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{AlgorithmFamily, DecodingKey, Validation};
use serde_json::Value;
use tokio::sync::Mutex;
use url::{Host, Url};

use super::key_info::KeyInfo;
use super::scope::{Proof, Scope};
use super::templates::Templates;
use crate::error::{Error, Result};
use crate::outbound;

/// Starts the id of such a caller. No key's id has a colon.
pub(super) const PREFIX: &str = "oidc:";
/// After this long the keys are fetched again, so one that the provider withdrew stops working.
const FRESH: Duration = Duration::from_mins(5);
/// How long they still serve while the provider is down.
const USABLE: Duration = Duration::from_hours(1);
/// Unknown key ids, which anyone can send, cause no more than one fetch in this time.
const BETWEEN_FETCHES: Duration = Duration::from_secs(2);
const CLOCK_SKEW_SECONDS: u64 = 30;

#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "OpenID Connect")]
#[expect(clippy::struct_field_names, reason = "the fields name the flags")]
pub struct OidcOptions {
    /// Accept JWTs of this issuer, written exactly as in their `iss`
    #[arg(long, value_name = "URL")]
    oidc_issuer: Option<String>,
    /// The `aud` that they must have
    #[arg(long, value_name = "TEXT")]
    oidc_audience: Option<String>,
    /// Grants for them, in which a name or value such as "{org}" stands for that claim
    #[arg(long, value_name = "JSON")]
    oidc_grants: Option<Templates>,
}

pub(super) struct Oidc {
    issuer: String,
    audience: String,
    templates: Templates,
    http: reqwest::Client,
    keys: ArcSwapOption<(Instant, Vec<Jwk>)>,
    last_fetch: Mutex<Option<Instant>>,
}

impl Oidc {
    /// This makes no request, so the server starts while the provider is down.
    pub fn new(options: &OidcOptions) -> Result<Option<Self>> {
        match options.clone() {
            OidcOptions { oidc_issuer: None, oidc_audience: None, oidc_grants: None } => Ok(None),
            OidcOptions {
                oidc_issuer: Some(issuer),
                oidc_audience: Some(audience),
                oidc_grants: Some(templates),
            } => {
                trusted(&issuer).map_err(|_| {
                    Error::invalid("--oidc-issuer must be an https:// URL, or http:// on loopback")
                })?;
                let http = outbound::client(Duration::from_secs(5))?;
                Ok(Some(Self {
                    issuer,
                    audience,
                    templates,
                    http,
                    keys: ArcSwapOption::empty(),
                    last_fetch: Mutex::default(),
                }))
            }
            _ => Err(Error::invalid(
                "give --oidc-issuer, --oidc-audience and --oidc-grants together",
            )),
        }
    }

    pub async fn authenticate(&self, token: &str) -> Result<Scope> {
        let refuse = |cause: &dyn std::fmt::Display| {
            Error::Unauthenticated(format!(
                "this token is not accepted ({cause}); get another from the identity provider"
            ))
        };
        let header = jsonwebtoken::decode_header(token).map_err(|_| refuse(&"it is no JWT"))?;
        let jwk =
            self.key(header.kid.as_deref()).await?.ok_or_else(|| refuse(&"its key is unknown"))?;
        let key = DecodingKey::from_jwk(&jwk).map_err(|_| refuse(&"its key is unusable"))?;
        // The key says which algorithm is used. A published secret would let anyone sign.
        let is_declared = jwk
            .common
            .key_algorithm
            .is_none_or(|own| serde_json::json!(own) == serde_json::json!(header.alg));
        if key.family() == AlgorithmFamily::Hmac || !is_declared {
            return Err(refuse(&"its algorithm is not that of a public key"));
        }
        let mut rules = Validation::new(header.alg);
        rules.set_issuer(&[&self.issuer]);
        rules.set_audience(&[&self.audience]);
        rules.set_required_spec_claims(&["exp", "iss", "aud", "sub"]);
        (rules.validate_nbf, rules.leeway) = (true, CLOCK_SKEW_SECONDS);
        let claims: Value =
            jsonwebtoken::decode(token, &key, &rules).map_err(|cause| refuse(&cause))?.claims;

        let subject = claims["sub"].as_str().filter(|it| (1..=255).contains(&it.len()));
        let end = claims["exp"].as_i64().and_then(|seconds| DateTime::from_timestamp(seconds, 0));
        let (subject, end) =
            subject.zip(end).ok_or_else(|| refuse(&"its sub or exp is malformed"))?;
        let (id, grants) = (format!("{PREFIX}{subject}"), self.templates.fill(&claims));
        let key = KeyInfo {
            id,
            name: subject.into(),
            grants,
            created_at: Utc::now(),
            expires_at: Some(end),
        };
        Ok(Scope::new(key, Proof::Identity))
    }

    async fn key(&self, id: Option<&str>) -> Result<Option<Jwk>> {
        let known = |age| {
            let keys = self.keys.load_full().filter(|keys| keys.0.elapsed() < age)?;
            let mut fitting =
                keys.1.iter().filter(|key| id.is_none() || key.common.key_id.as_deref() == id);
            Some(fitting.next().filter(|_| fitting.next().is_none()).cloned())
        };
        if let Some(Some(key)) = known(FRESH) {
            return Ok(Some(key));
        }
        let mut last_fetch = self.last_fetch.lock().await;
        if last_fetch.is_none_or(|at| at.elapsed() >= BETWEEN_FETCHES) {
            match self.fetch().await {
                Ok(keys) => self.keys.store(Some(Arc::new((Instant::now(), keys)))),
                Err(cause) => {
                    tracing::warn!(%cause, "the identity provider's keys were not fetched");
                }
            }
            *last_fetch = Some(Instant::now());
        }
        known(USABLE).ok_or_else(|| {
            Error::Upstream("the identity provider cannot be reached; try again shortly".into())
        })
    }

    async fn fetch(&self) -> Result<Vec<Jwk>> {
        let get = async |url: &str| outbound::json::<Value>(self.http.get(trusted(url)?)).await;
        let discovery =
            get(&format!("{}/.well-known/openid-configuration", self.issuer.trim_end_matches('/')))
                .await?;
        if discovery["issuer"] != self.issuer {
            return Err(Error::invalid(format!(
                "its discovery document names the issuer {}",
                discovery["issuer"]
            )));
        }
        let set = get(discovery["jwks_uri"].as_str().unwrap_or_default()).await?;
        let keys = set["keys"].as_array().into_iter().flatten();
        let keys = keys.filter_map(|key| serde_json::from_value::<Jwk>(key.clone()).ok());
        Ok(keys.filter(|key| key.common.public_key_use != Some(PublicKeyUse::Encryption)).collect())
    }
}

/// Keys that came over plain HTTP from another machine could be anyone's.
fn trusted(text: &str) -> Result<Url> {
    let url = Url::parse(text).map_err(Error::invalid)?;
    let is_loopback = match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    };
    let is_safe = url.scheme() == "https" || (url.scheme() == "http" && is_loopback);
    is_safe.then_some(url).ok_or_else(|| Error::invalid(format!("{text} is not an https:// URL")))
}
