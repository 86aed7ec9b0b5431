//! The operator's vending flags.

use std::time::Duration;

#[derive(Clone, Copy, PartialEq, Eq, Debug, clap::ValueEnum)]
pub enum Mode {
    /// `none` with --no-auth; the cloud's own where that is configured; else `gateway`
    Auto,
    /// Temporary credentials from AssumeRole, on AWS or MinIO
    Sts,
    /// Downscoped tokens of Google Cloud
    Gcs,
    /// User delegation SAS for a directory of Azure Data Lake Storage
    Azure,
    /// Credentials for this server's own S3 endpoint
    Gateway,
    /// The location alone
    None,
}

#[derive(Clone, Debug, clap::Args)]
pub struct VendingOptions {
    /// How clients get storage credentials
    #[arg(long, value_enum, value_name = "MODE", default_value = "auto")]
    pub vending: Mode,

    /// URL of the STS service [default: the S3 endpoint if one is set, else the cloud's]
    #[arg(long, value_name = "URL")]
    pub sts_endpoint: Option<url::Url>,

    /// Role to assume for vended credentials; AWS needs one, MinIO does not
    #[arg(long, value_name = "ARN")]
    pub sts_role_arn: Option<String>,

    /// External id that the role's trust policy asks for
    #[arg(long, value_name = "TEXT")]
    pub sts_external_id: Option<crate::secret::Secret>,

    /// How long vended credentials last
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = humantime::parse_duration)]
    pub credential_ttl: Duration,
}

impl VendingOptions {
    /// Whether clients get locations and no credentials.
    pub fn is_off(&self, no_auth: bool) -> bool {
        self.vending == Mode::None || (self.vending == Mode::Auto && no_auth)
    }
}
