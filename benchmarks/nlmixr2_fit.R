# MAP fits and forecasts by nlmixr2est, at the fastest settings found.
#
#     Rscript nlmixr2_fit.R FOLDER MODEL COEFFICIENT...
#
# Reads FOLDER/subjects.csv, which nlmixr2.py makes, and writes fits.csv, forecasts.csv and run.txt.

suppressMessages(library(nlmixr2est))
rxode2::setRxThreads(1)

CHUNK <- 300 # one large call is slower for each fit

le2014 <- function() {
  ini({
    typical_cl <- 0.258
    typical_v <- 0.644
    eta_CL + eta_V ~ c(0.1681, 0.001968, 0.0144)
    additive_sd <- 1
    proportional_sd <- 0.28
  })
  model({
    cl <- typical_cl * WT^0.75 * (0.4 / SCR)^0.431 * (log(365.25 * AGE) / 7.7)^0.808 * exp(eta_CL)
    v <- typical_v * WT * exp(eta_V)
    level <- linCmt()
    level ~ add(additive_sd) + prop(proportional_sd) + combined2()
  })
}

thomson2009 <- function() {
  ini({
    typical_cl <- 2.99
    typical_v <- 0.675
    typical_q <- 2.28
    typical_vp <- 0.732
    eta_CL ~ 0.0729
    eta_V ~ 0.0225
    eta_Q ~ 0.2401
    eta_V2 ~ 1.69
    additive_sd <- 1.6
    proportional_sd <- 0.15
  })
  model({
    renal <- (140 - AGE) * WT / (72 * SCR) * (1 - 0.15 * FEMALE)
    cl <- typical_cl * (1 + 0.0154 * (renal - 66)) * exp(eta_CL)
    v <- typical_v * WT * exp(eta_V)
    q <- typical_q * exp(eta_Q)
    vp <- typical_vp * WT * exp(eta_V2)
    level <- linCmt()
    level ~ add(additive_sd) + prop(proportional_sd) + combined2()
  })
}

saturable <- function() {
  ini({
    typical_ka <- 1.2
    typical_cl <- 13
    typical_v <- 50
    eta_CL ~ 0.09
    eta_V ~ 0.09
    eta_KA ~ 0.2
    additive_sd <- 1
    proportional_sd <- 0.15
  })
  model({
    ka <- typical_ka * exp(eta_KA)
    cl <- typical_cl * (WT / 70)^0.75 * exp(eta_CL)
    v <- typical_v * WT / 70 * exp(eta_V)
    level <- central / v
    exchange <- 6.5 * (level - tissue / 40)
    d / dt(depot) <- -ka * depot
    d / dt(central) <- ka * depot - exchange - cl * level / (1 + level / 15)
    d / dt(tissue) <- exchange
    level ~ add(additive_sd) + prop(proportional_sd) + combined2()
  })
}

# nlmixr2 has no coefficient on the prior; dividing omega by it gives the same objective.
flattened <- function(model, coef) {
  model <- rxode2::rxUiDecompress(model)
  settings <- model$iniDf
  is_omega <- !is.na(settings$neta1)
  settings$est[is_omega] <- settings$est[is_omega] / coef
  rxode2::ini(model) <- settings
  model
}

COLUMNS <- c("ID", "TIME", "EVID", "AMT", "RATE", "DV", "WT", "AGE", "SCR", "FEMALE")
CONTROL <- posthocControl(
  interaction = TRUE, calcTables = FALSE, covMethod = "", print = 0,
  rxControl = rxode2::rxControl(covsInterpolation = "nocb")
)

estimate <- function(model, rows) {
  last_fitted <- ave(seq_len(nrow(rows)) * (rows$EVID == 0), rows$ID, FUN = max)
  history <- rows[seq_len(nrow(rows)) <= last_fitted, COLUMNS]
  eta <- nlmixr2(model, history, est = "posthoc", control = CONTROL)$eta
  data.frame(ID = as.integer(as.character(eta$ID)), eta[ETAS])
}

# The rows that are not doses, each with its predicted level.
predicted <- function(eta, rows) {
  parameters <- cbind(eta, as.list(THETA))
  solved <- rxode2::rxSolve(
    SIMULATOR, parameters, rows[COLUMNS],
    covsInterpolation = "nocb", addDosing = FALSE, returnType = "data.frame"
  )
  cbind(rows[rows$EVID != 1, ], forecast = solved$level)
}

objective <- function(eta, fitted, coef) {
  variance <- THETA[["additive_sd"]]^2 + (THETA[["proportional_sd"]] * fitted$forecast)^2
  data_term <- rowsum((fitted$DV - fitted$forecast)^2 / variance + log(variance), fitted$ID)
  data_term[, 1] + coef * mahalanobis(eta[ETAS], rep(0, length(ETAS)), POPULATION$omega)
}

fit_chunk <- function(rows, index) {
  eta <- estimate(MODELS[[index]], rows)
  levels <- predicted(eta, rows)
  fitted <- levels[levels$EVID == 0, ]
  eta$objective <- objective(eta, fitted, COEFS[index])
  list(
    fits = cbind(eta, scheme = fitted$scheme[!duplicated(fitted$ID)], coef = index),
    forecasts = cbind(levels[levels$target == 1, c("scheme", "forecast")], coef = index)
  )
}

arguments <- commandArgs(trailingOnly = TRUE)
in_folder <- function(name) file.path(arguments[1], name)
COEFS <- as.numeric(arguments[-(1:2)])
POPULATION <- nlmixr2(get(arguments[2]))
ETAS <- rownames(POPULATION$omega)
THETA <- POPULATION$theta
SIMULATOR <- rxode2::rxode2(paste(head(POPULATION$lstChr, -1), collapse = "\n"))
MODELS <- lapply(COEFS, flattened, model = POPULATION)
subjects <- read.csv(in_folder("subjects.csv"))
chunks <- split(subjects, ceiling(subjects$ID / max(subjects$ID) * ceiling(max(subjects$ID) / CHUNK)))

invisible(fit_chunk(subjects[subjects$ID <= 2, ], 1)) # compiles
spent <- system.time(
  results <- unlist(lapply(seq_along(COEFS), function(index) lapply(chunks, fit_chunk, index)), FALSE)
)
for (table in c("fits", "forecasts")) {
  rows <- do.call(rbind, lapply(results, `[[`, table))
  write.csv(rows, in_folder(paste0(table, ".csv")), row.names = FALSE)
}
cat(spent[["user.self"]] + spent[["sys.self"]], format(packageVersion("nlmixr2est")), file = in_folder("run.txt"))
