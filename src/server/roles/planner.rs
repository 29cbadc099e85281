//! What to follow and where to send it, from the flags and the deployment file together.

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;
use std::{env, path};

use crate::base::text_file;
use crate::invalidation::{Database, PipelinePlan, SourceConfig, StatementKeys, Template};
use crate::server::config::FollowOptions;
use crate::server::error::StartError;
use crate::topology::{InvalidationConfig, Topology};

const PASSWORD_VARIABLE: &str = "LOOKASIDE_DATABASE_PASSWORD";
const MAX_TICK: Duration = Duration::from_millis(100);
/// So that an idle database never seems too far ahead.
const TICKS_IN_MAX_LAG: u32 = 4;

/// Makes the pipeline's plan, at the start and after each reload. It reads the password while the
/// process may still be root, and is in the directory where it started.
pub struct Planner {
    pub options: FollowOptions,
    is_in_router: bool,
    password: Option<Vec<u8>>,
}

impl Planner {
    fn new(options: &FollowOptions, is_in_router: bool) -> Result<Self, StartError> {
        let mut password = env::var_os(PASSWORD_VARIABLE).map(OsString::into_vec);
        if let Some(path) = &options.password_file {
            let text = text_file::read(path).map_err(|error| {
                StartError::Config(format!("cannot read --password-file {path:?}: {error}"))
            })?;
            password = Some(text.lines().next().unwrap_or_default().trim_end().into());
        }
        let state_dir = options
            .state_dir
            .as_ref()
            .map(path::absolute)
            .transpose()
            .map_err(StartError::system("find --state-dir"))?;
        Ok(Self { options: FollowOptions { state_dir, ..options.clone() }, is_in_router, password })
    }

    /// With the plan for the start. `topology` is `None` in a cache.
    pub fn with_first_plan(
        options: &FollowOptions,
        topology: Option<&Topology>,
    ) -> Result<(Self, PipelinePlan), StartError> {
        let (planner, no_file) =
            (Self::new(options, topology.is_some())?, InvalidationConfig::default());
        let plan = planner.plan(topology.map_or(&no_file, |topology| &topology.invalidation));
        Ok((planner, plan.map_err(StartError::Usage)?))
    }

    pub fn plan(&self, file: &InvalidationConfig) -> Result<PipelinePlan, String> {
        let options = &self.options;
        let url = options.follow.as_ref().or(file.database.as_ref());
        let mut database = database(url.ok_or(
            "the pipeline needs --follow URL, or a database for this region in --config",
        )?)?;
        database.password = self.password.clone().or(database.password);
        let mut templates = [templates(file)?, options.invalidate.clone()].concat();
        let mut seen = HashSet::new();
        templates.retain(|template| seen.insert(template.to_string()));
        if let Some(template) = templates
            .iter()
            .find(|template| self.is_in_router && template.has_only_routing_prefix())
        {
            return Err(format!("{template} needs some text after its routing prefix"));
        }
        let are_expected =
            options.statement_keys || file.has_statement_keys || templates.is_empty();
        let statement_keys = match (options.templates_only || file.is_templates_only, are_expected)
        {
            (false, false) => StatementKeys::Possible,
            (false, true) => StatementKeys::Expected,
            (true, false) => StatementKeys::Ignored,
            (true, true) if templates.is_empty() => {
                return Err("with templates only, and no template, nothing would be deleted".into());
            }
            (true, true) => return Err("give templates only or statement keys, not both".into()),
        };
        if let Some(lane) = file.lanes.iter().find(|lane| lane.routers.is_empty()) {
            return Err(format!(
                "the cluster {} needs routers, to which the pipeline can send its deletes",
                lane.name
            ));
        }
        let tick = options.lag_limit().map_or(MAX_TICK, |lag| MAX_TICK.min(lag / TICKS_IN_MAX_LAG));
        let scratch_directory =
            options.state_dir.clone().filter(|_| !options.dry_run).unwrap_or_else(env::temp_dir);
        Ok(PipelinePlan {
            source: SourceConfig { database, templates, statement_keys, tick, scratch_directory },
            lanes: file.lanes.clone(),
            is_in_router: self.is_in_router,
            repeat_delays: options.delete_again.0.clone(),
            max_lag: options.lag_limit(),
            monitor_interval: options.monitor_interval,
        })
    }
}

/// What a file can get wrong, whether or not this process runs its pipeline.
pub fn check(file: &InvalidationConfig) -> Result<(), String> {
    file.database.as_deref().map(database).transpose().and(templates(file)).map(drop)
}

fn database(url: &str) -> Result<Database, String> {
    url.trim().parse().map_err(|cause| format!("the database's URL: {cause}"))
}

pub fn templates(file: &InvalidationConfig) -> Result<Vec<Template>, String> {
    file.templates
        .iter()
        .map(|text| text.parse().map_err(|cause| format!("invalidate: {cause}")))
        .collect()
}
