//! What to follow and where to send it, from the flags and the deployment file together.

use std::collections::HashSet;
use std::time::Duration;
use std::{env, path};

use super::databases::{self, Passwords};
use crate::invalidation::{
    Database, DatabaseName, DatabaseTemplate, PipelinePlan, SourceConfig, StatementKeys, Template,
};
use crate::server::config::FollowOptions;
use crate::server::error::StartError;
use crate::topology::{InvalidationConfig, Topology};

const MAX_TICK: Duration = Duration::from_millis(100);
/// So that an idle database never seems too far ahead.
const TICKS_IN_MAX_LAG: u32 = 4;

/// Makes a plan for each database's pipeline, at the start and after each reload. It reads the
/// passwords while the process may still be root, and is in the directory where it started.
pub struct Planner {
    pub options: FollowOptions,
    is_in_router: bool,
    passwords: Passwords,
}

impl Planner {
    fn new(options: &FollowOptions, is_in_router: bool) -> Result<Self, StartError> {
        let passwords = Passwords::read(&options.password_file)?;
        let state_dir = options
            .state_dir
            .as_ref()
            .map(path::absolute)
            .transpose()
            .map_err(StartError::system("find --state-dir"))?;
        Ok(Self {
            options: FollowOptions { state_dir, ..options.clone() },
            is_in_router,
            passwords,
        })
    }

    /// With the plans for the start. `topology` is `None` in a cache.
    pub fn with_first_plans(
        options: &FollowOptions,
        topology: Option<&Topology>,
    ) -> Result<(Self, Vec<PipelinePlan>), StartError> {
        let (planner, no_file) =
            (Self::new(options, topology.is_some())?, InvalidationConfig::default());
        let plans = planner.plans(topology.map_or(&no_file, |topology| &topology.invalidation));
        Ok((planner, plans.map_err(StartError::Usage)?))
    }

    /// In the order of the databases' names.
    pub fn plans(&self, file: &InvalidationConfig) -> Result<Vec<PipelinePlan>, String> {
        let databases = databases::choose(&self.options.follow, file, &self.passwords)?;
        let templates = [database_templates(file)?, self.options.invalidate.clone()].concat();
        if let Some(stray) = templates.iter().find(|it| !databases.contains_key(&it.database)) {
            let prefixes = Vec::from_iter(databases.keys().map(|name| format!("{name}:")));
            return Err(format!(
                "{} belongs to no followed database: start it with {}",
                stray.database.qualify(&stray.template),
                prefixes.join(" or ")
            ));
        }
        let plan = |(name, database): (DatabaseName, Database)| {
            let own = templates.iter().filter(|it| it.database == name);
            let own = own.map(|it| it.template.clone()).collect();
            self.plan(name.clone(), database, own, file).map_err(|cause| match name.given() {
                Some(name) => format!("the database {name}: {cause}"),
                None => cause,
            })
        };
        databases.into_iter().map(plan).collect()
    }

    fn plan(
        &self,
        name: DatabaseName,
        database: Database,
        mut templates: Vec<Template>,
        file: &InvalidationConfig,
    ) -> Result<PipelinePlan, String> {
        let options = &self.options;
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
            source: SourceConfig {
                name,
                database,
                templates,
                statement_keys,
                tick,
                scratch_directory,
            },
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
    databases::of_file(file).and(templates(file)).map(drop)
}

/// Those of all the file's databases.
pub fn templates(file: &InvalidationConfig) -> Result<Vec<Template>, String> {
    Ok(database_templates(file)?.into_iter().map(|it| it.template).collect())
}

fn database_templates(file: &InvalidationConfig) -> Result<Vec<DatabaseTemplate>, String> {
    file.templates
        .iter()
        .map(|text| text.parse().map_err(|cause| format!("invalidate: {cause}")))
        .collect()
}
